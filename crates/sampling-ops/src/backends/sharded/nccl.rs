//! The collective on NCCL.

use std::rc::Rc;

use candle_core::cuda::cudarc::nccl::Comm;

use super::wire::Collective;

/// A [`Collective`] on the communicator that a tensor-parallel model already has.
#[derive(Debug)]
pub struct Nccl(pub Rc<Comm>);

impl Collective for Nccl {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn ranks(&self) -> usize {
        self.0.world_size()
    }

    fn all_gather(
        &mut self,
        own: &[u8],
        all: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let stream = self.0.stream();
        // NCCL exchanges only device memory, so the bytes go to the card and back.
        let sent = stream.clone_htod(own)?;
        let mut received = stream.alloc_zeros::<u8>(all.len())?;
        self.0.all_gather(&sent, &mut received).map_err(|error| format!("{error:?}"))?;
        stream.memcpy_dtoh(&received, all)?;
        Ok(stream.synchronize()?)
    }
}
