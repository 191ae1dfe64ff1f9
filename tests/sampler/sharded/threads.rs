//! Ranks as threads of this process.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use sampling_engine::BoxError;
use sampling_engine::sharded::Collective;

/// It fails where a real collective would hang or overrun a buffer.
pub struct Threads {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
}

impl Collective for Threads {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.to.len()
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
        self.to.iter().try_for_each(|rank| rank.send(own.to_vec()))?;
        for (rank, part) in self.from.iter().zip(all.chunks_mut(own.len())) {
            part.copy_from_slice(&rank.recv_timeout(Duration::from_secs(120))?);
        }
        Ok(())
    }
}

/// Each rank's result.
pub fn on_ranks<T: Send>(ranks: usize, work: impl Fn(Threads) -> T + Sync) -> Vec<T> {
    let mut all: Vec<Threads> =
        (0..ranks).map(|rank| Threads { rank, to: vec![], from: vec![] }).collect();
    for (sender, receiver) in
        (0..ranks).flat_map(|sender| (0..ranks).map(move |receiver| (sender, receiver)))
    {
        let (to, from) = channel();
        all[sender].to.push(to);
        all[receiver].from.push(from);
    }
    std::thread::scope(|scope| {
        let threads: Vec<_> = all.into_iter().map(|rank| scope.spawn(|| work(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
