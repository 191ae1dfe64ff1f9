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

/// How far a card has got towards a kernel that can be used.
enum Card<K: ?Sized> {
    /// No kernel has been compiled yet.
    Untried,
    /// The kernel has been compiled, but has not yet passed the probe.
    Compiled(Arc<K>),
    /// The kernel has passed the probe.
    Trusted(Arc<K>),
    /// Compiling or probing failed for this reason, and would fail again.
    Refused(String),
}

/// The state of every card that has been used. The outer lock is held only to look a card up.
///
/// `K` is the kernel's type. Each of its two builds has a `Cards` of its own.
pub(super) struct Cards<K: ?Sized>(Mutex<HashMap<DeviceLocation, Arc<Mutex<Card<K>>>>>);

impl<K: ?Sized> Default for Cards<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// Returns the kernel of the device's card, or the reason why it has none. The first call for a
/// card compiles the kernel, and probes it against `reference`.
pub(super) fn kernel_of(
    device: &Device,
    reference: &dyn Backend,
) -> Result<Arc<dyn Kernel>, String> {
    static CARDS: LazyLock<Cards<dyn Kernel>> = LazyLock::new(Cards::default);
    CARDS.kernel(device.location(), || compile(device), |kernel| probe(kernel, device, reference))
}

/// Compiles the kernel for the device's platform, if that platform's feature is on.
fn compile(device: &Device) -> Result<Arc<dyn Kernel>, Failure> {
    match device.location() {
        #[cfg(feature = "cuda")]
        DeviceLocation::Cuda { gpu_id } => Ok(Arc::new(super::cuda::Cuda::load(gpu_id)?)),
        #[cfg(feature = "metal")]
        DeviceLocation::Metal { .. } => {
            Ok(Arc::new(super::metal::Metal::compile(device.as_metal_device()?)?))
        }
        _ => Err(missing_feature()),
    }
}

/// The failure of a device whose platform is not in this build of the crate.
pub(super) fn missing_feature() -> Failure {
    Failure::Lasting(
        "sampling-engine was built without this device's feature, cuda or metal".to_owned(),
    )
}

impl<K: ?Sized> Cards<K> {
    fn card(&self, location: DeviceLocation) -> Arc<Mutex<Card<K>>> {
        let untried = || Arc::new(Mutex::new(Card::Untried));
        lock(&self.0).entry(location).or_insert_with(untried).clone()
    }

    /// Whether the card's kernel has been trusted or refused, so that nothing is left to compile or probe.
    pub(super) fn is_settled(&self, location: DeviceLocation) -> bool {
        matches!(*lock(&self.card(location)), Card::Trusted(_) | Card::Refused(_))
    }

    /// Takes the card at `location` through whichever of `compile` and `probe` it has yet to pass,
    /// and returns its kernel. A lasting failure is remembered. A passing failure leaves the card
    /// as it was, so that the next call tries that step again.
    pub(super) fn kernel(
        &self,
        location: DeviceLocation,
        compile: impl Fn() -> Result<Arc<K>, Failure>,
        probe: impl Fn(&Arc<K>) -> Result<(), Failure>,
    ) -> Result<Arc<K>, String> {
        let card = self.card(location);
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

/// Runs `step`, and turns a panic into a lasting failure, because the device libraries panic on
/// some failures.
fn contained<T>(step: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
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

    /// What happened in three uses of one card.
    #[derive(Debug, PartialEq)]
    struct Uses {
        errors: [Option<String>; 3],
        compiles: u32,
        probes: u32,
    }

    /// Uses a card three times. Its first probe ends in `fail`, and any later probe passes.
    fn use_three_times(fail: fn() -> Failure) -> Uses {
        let cards = Cards::default();
        let compiles = Cell::new(0);
        let probes = Cell::new(0);
        let compile = || {
            compiles.update(|count| count + 1);
            compiled()
        };
        let probe = |_: &Arc<dyn Kernel>| {
            probes.update(|count| count + 1);
            if probes.get() == 1 { Err(fail()) } else { Ok(()) }
        };
        let errors = std::array::from_fn(|_| cards.kernel(CARDS[0], compile, probe).err());
        Uses { errors, compiles: compiles.get(), probes: probes.get() }
    }

    #[test]
    fn only_a_lasting_failure_is_remembered() {
        let recovered = Uses { errors: [Some("full".into()), None, None], compiles: 1, probes: 2 };
        assert_eq!(use_three_times(|| Failure::Passing("full".into())), recovered);

        let refused = |reason: &str| Uses {
            errors: std::array::from_fn(|_| Some(reason.to_owned())),
            compiles: 1,
            probes: 1,
        };
        assert_eq!(use_three_times(|| Failure::Lasting("wrong".into())), refused("wrong"));
        assert_eq!(use_three_times(|| panic!()), refused("the device's library panicked"));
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
