//! The kernel of each card, compiled and probed once for the process.
//!
//! Several candle `Device`s can share a card, and nothing here holds any of them. A card has a lock
//! of its own, so its first use delays only the calls that need its kernel.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, Mutex};

use candle_core::{Device, DeviceLocation};

use super::probe::probe;
use super::{Failure, Kernel, lock};
use crate::program::Backend;

#[derive(Default)]
enum Card {
    #[default]
    Untried,
    Compiled(Arc<dyn Kernel>),
    Trusted(Arc<dyn Kernel>),
    Refused(String),
}

#[derive(Default)]
struct Cards(Mutex<HashMap<DeviceLocation, Arc<Mutex<Card>>>>);

/// The kernel of a GPU, or the reason why it has none.
pub(super) fn kernel_of(
    device: &Device,
    reference: &dyn Backend,
) -> Result<Arc<dyn Kernel>, String> {
    static CARDS: LazyLock<Cards> = LazyLock::new(Cards::default);
    CARDS.kernel(device.location(), || compile(device), |kernel| probe(kernel, device, reference))
}

fn compile(device: &Device) -> Result<Arc<dyn Kernel>, Failure> {
    match device.location() {
        #[cfg(feature = "cuda")]
        DeviceLocation::Cuda { gpu_id } => Ok(Arc::new(super::cuda::Cuda::load(gpu_id)?)),
        #[cfg(feature = "metal")]
        DeviceLocation::Metal { .. } => {
            Ok(Arc::new(super::metal::Metal::compile(device.as_metal_device()?)?))
        }
        _ => Err(Failure::Lasting(
            "sampling-engine was built without this device's feature, cuda or metal".to_owned(),
        )),
    }
}

impl Cards {
    fn kernel(
        &self,
        location: DeviceLocation,
        compile: impl Fn() -> Result<Arc<dyn Kernel>, Failure>,
        probe: impl Fn(&Arc<dyn Kernel>) -> Result<(), Failure>,
    ) -> Result<Arc<dyn Kernel>, String> {
        let card = lock(&self.0).entry(location).or_default().clone();
        let mut card = lock(&card);
        loop {
            let advanced = match &*card {
                Card::Untried => contained(|| compile().map(Card::Compiled)),
                Card::Compiled(kernel) => {
                    contained(|| probe(kernel).map(|()| Card::Trusted(kernel.clone())))
                }
                Card::Trusted(kernel) => return Ok(kernel.clone()),
                Card::Refused(reason) => return Err(reason.clone()),
            };
            *card = match advanced {
                Ok(next) => next,
                Err(Failure::Lasting(reason)) => Card::Refused(reason),
                Err(Failure::Passing(reason)) => return Err(reason),
            };
        }
    }
}

/// The device libraries panic on some failures.
fn contained(step: impl FnOnce() -> Result<Card, Failure>) -> Result<Card, Failure> {
    catch_unwind(AssertUnwindSafe(step))
        .unwrap_or_else(|_| Err(Failure::Lasting("the device's library panicked".to_owned())))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::super::{Launch, Queued};
    use super::*;

    struct Unused;

    impl Kernel for Unused {
        fn launch(&self, _: Launch) -> candle_core::Result<Queued> {
            candle_core::bail!("these tests launch nothing")
        }
    }

    const CARDS: [DeviceLocation; 2] =
        [DeviceLocation::Cuda { gpu_id: 0 }, DeviceLocation::Cuda { gpu_id: 1 }];

    fn compiled() -> Result<Arc<dyn Kernel>, Failure> {
        Ok(Arc::new(Unused))
    }

    /// The errors of three uses of a card whose first probe fails, and its compiles and probes.
    fn uses(fail: fn() -> Failure) -> ([Option<String>; 3], (u32, u32)) {
        let (cards, compiles, probes) = (Cards::default(), Cell::new(0), Cell::new(0));
        let compile = || {
            compiles.update(|count| count + 1);
            compiled()
        };
        let probe = |_: &Arc<dyn Kernel>| match probes.replace(probes.get() + 1) {
            0 => Err(fail()),
            _ => Ok(()),
        };
        let errors = [(); 3].map(|()| cards.kernel(CARDS[0], compile, probe).err());
        (errors, (compiles.get(), probes.get()))
    }

    #[test]
    fn only_a_lasting_failure_is_remembered() {
        let thrice = |reason: &str| [(); 3].map(|()| Some(reason.to_owned()));
        assert_eq!(
            uses(|| Failure::Passing("full".into())),
            ([Some("full".into()), None, None], (1, 2))
        );
        assert_eq!(uses(|| Failure::Lasting("wrong".into())), (thrice("wrong"), (1, 1)));
        assert_eq!(uses(|| panic!()), (thrice("the device's library panicked"), (1, 1)));
    }

    #[test]
    fn one_card_compiles_without_holding_up_another() {
        let cards = Cards::default();
        let compile = || {
            assert!(cards.0.try_lock().is_ok());
            assert!(cards.kernel(CARDS[1], compiled, |_| Ok(())).is_ok());
            compiled()
        };
        assert!(cards.kernel(CARDS[0], compile, |_| Ok(())).is_ok());
    }

    #[test]
    fn a_device_without_its_feature_is_named() {
        assert!(
            kernel_of(&Device::Cpu, &crate::backend::Cpu)
                .is_err_and(|reason| reason.contains("built without"))
        );
    }
}
