//! The collective on MPI.

use mpi::traits::{Communicator, CommunicatorCollectives};

use super::wire::Collective;

/// A [`Collective`] on a communicator of the `mpi` crate, such as `universe.world()`.
#[derive(Debug)]
pub struct Mpi<C>(pub C);

impl<C: Communicator> Collective for Mpi<C> {
    fn rank(&self) -> usize {
        self.0.rank() as usize
    }

    fn ranks(&self) -> usize {
        self.0.size() as usize
    }

    fn all_gather(
        &mut self,
        own: &[u8],
        all: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        // MPI counts in an i32, and the `mpi` crate panics on a longer buffer. Every rank has the
        // same length, so all of them return this error together.
        if i32::try_from(all.len()).is_err() {
            let bytes = all.len();
            let most = i32::MAX;
            return Err(
                format!("a round has {bytes} bytes, but MPI can count at most {most}").into()
            );
        }
        self.0.all_gather_into(own, all);
        Ok(())
    }
}
