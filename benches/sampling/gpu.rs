//! Whole batches on a GPU, with its cache cold.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use sampling_engine::half::bf16;
use sampling_engine::speculation::{Acceptance, Draft};
use sampling_engine::{Batch, RowError, Sample, Sampler, SamplingPath, Sequence};
use sampling_ops::{is_stand_in, test_device};
use sampling_yardstick::Yardstick;

use crate::contestants::sequence_after;
use crate::rivals::Candle;
use crate::table::{Table, number, times, verdict};
use crate::workloads::{self, Workload};

pub const WIDTH: usize = 131_072;
const BATCHES: [usize; 3] = [1, 32, 256];
const PEERS: [&str; 2] = ["PyTorch", "FlashInfer"];
/// Several times the largest L2 cache.
const FLUSH_BYTES: usize = 256 << 20;
/// Reading that again and again keeps the card busy while the host queues the work, so that the
/// device's clock does not count the host's time.
const FLUSHES: usize = 8;
/// The targets on an H100: microseconds on the card and on the host for one row, reads at the largest
/// batch with and without a top-p of its own, and times the faster peer's speed.
const MOST_FOR_ONE_ROW: [f64; 2] = [15.0, 10.0];
const MOST_READS: [f64; 2] = [1.5, 2.5];
const LEAST_LEAD: f64 = 2.0;
const DRAFTED: usize = 4;
const ROUNDS: usize = 21;
/// A slow contestant gets fewer rounds, so that the table takes under two minutes.
const MOST_TIME: Duration = Duration::from_millis(400);

/// Microseconds, by workload, batch and peer.
pub type PeerTimes = HashMap<(String, usize, String), f64>;

/// `real` has at least `WIDTH` columns.
pub fn print_table(real: &Tensor, peers: Option<&Path>) -> Result<()> {
    let peers = peers.map(read_peers).transpose()?.unwrap_or_default();
    let real = real.narrow(1, 0, WIDTH)?.contiguous()?;
    let history = workloads::history(&real.get(0)?.to_vec1()?);
    let (device, clock) = (test_device(), Clock::new()?);
    let upload = |batch: usize| -> Result<Tensor> {
        let logits = workloads::batch_of(batch, &real)?.to_dtype(DType::BF16)?;
        let uploaded = logits.to_device(&device)?;
        ensure!(clock.yardstick.checksum(&uploaded)? == checksum(&logits)?, "the read is wrong");
        Ok(uploaded)
    };
    if is_stand_in() {
        for workload in workloads::all()? {
            time_batch(&clock, &workload, &upload(2)?, &history)?;
        }
        println!("\nOn the stand-in driver each workload ran once, and nothing was timed.");
        return Ok(());
    }

    let table = Table::start(
        &format!(
            "Median microseconds per batch of {WIDTH} bf16 logits on {:?}, with a cold cache. Up to \
             the peers they are the device's; queue, step, verify, host and candle are the host's",
            device.location()
        ),
        "workload",
        &[
            "batch", "read", "kernel", "reads", PEERS[0], PEERS[1], "queue", "step", "verify",
            "host", "candle", "speed-up", "targets",
        ],
    );
    for batch in BATCHES {
        let logits = upload(batch)?;
        for workload in workloads::all()? {
            let [read, kernel, queue, step, verify, host, candle] =
                time_batch(&clock, &workload, &logits, &history)?;
            let [pytorch, flashinfer] = PEERS.map(|peer| {
                *peers.get(&(workload.name.to_owned(), batch, peer.to_owned())).unwrap_or(&f64::NAN)
            });
            let figures = [
                read,
                kernel,
                kernel / read,
                pytorch,
                flashinfer,
                queue,
                step,
                verify,
                host,
                candle,
            ];
            let mut cells = vec![batch.to_string()];
            cells.extend(figures.map(|figure| number(figure, 1)));
            cells.push(times(candle / step));
            let is_top_p_alone = workload.params.top_p.is_some() && workload.params.top_k.is_none();
            let is_quick = match batch {
                1 => kernel <= MOST_FOR_ONE_ROW[0] && queue <= MOST_FOR_ONE_ROW[1],
                256 => kernel / read <= MOST_READS[usize::from(is_top_p_alone)],
                _ => true,
            };
            // A peer that was not timed is NaN, which `min` passes over.
            cells.push(verdict(
                is_quick && LEAST_LEAD * kernel <= pytorch.min(flashinfer).min(f64::INFINITY),
            ));
            table.line(workload.name, &cells);
        }
    }
    Ok(())
}

fn time_batch(
    clock: &Clock,
    workload: &Workload,
    logits: &Tensor,
    history: &[u32],
) -> Result<[f64; 7]> {
    let [fused, host] = [SamplingPath::Fused, SamplingPath::Host]
        .map(|path| Sampler::builder(WIDTH).path(path).strict_gpu(true).build());
    let (batch, first) = (logits.dim(0)?, sequence_after(&fused, &workload.params, history)?);
    let sequences: Vec<Sequence> = (0..batch as u32).map(|stream| first.fork(stream)).collect();
    let succeeded = |rows: Vec<Result<Sample, RowError>>| -> Result<()> {
        Ok(rows.into_iter().try_for_each(|row| row.map(drop))?)
    };

    let read = median(|| Ok(clock.on_device(|| Ok(clock.yardstick.read(logits)?))?.0))?;
    let kernel = median(|| {
        let (time, pending) = clock.on_device(|| Ok(fused.submit(logits, &sequences, &[])?))?;
        succeeded(pending.wait(&sequences)?).map(|()| time)
    })?;
    let queue = median(|| {
        let mut pending = None;
        let time = clock.on_host(|| {
            pending = Some(fused.submit(logits, &sequences, &[])?);
            Ok(())
        })?;
        pending.map_or(Ok(()), |pending| succeeded(pending.wait(&sequences)?)).map(|()| time)
    })?;
    let verify = time_verification(clock, &fused, logits, &sequences)?;
    let [step, host] = [&fused, &host]
        .map(|sampler| median(|| clock.on_host(|| succeeded(sampler.sample(logits, &sequences)?))));

    // A view would make `LogitsProcessor` read the whole batch back for each row.
    let own_row = |row: usize| logits.get(row)?.force_contiguous();
    let rows: Vec<Tensor> = (0..batch).map(own_row).collect::<Result<_, _>>()?;
    let mut processor = Candle::new(&workload.params);
    let mut each_row = || rows.iter().try_for_each(|row| processor.sample(row, history).map(drop));
    let candle = if is_stand_in() { f64::NAN } else { median(|| clock.on_host(&mut each_row))? };
    Ok([read, kernel, queue, step?, verify, host?, candle])
}

/// Rejection sampling, of a draft for each sequence whose every position has that sequence's row.
fn time_verification(
    clock: &Clock,
    sampler: &Sampler,
    logits: &Tensor,
    sequences: &[Sequence],
) -> Result<f64> {
    let (mut batch, mut drafts) = (Batch::new(), Vec::new());
    for (sequence, sample) in sequences.iter().zip(sampler.sample(logits, sequences)?) {
        let draft = Draft::new([sample?.token; DRAFTED]).acceptance(Acceptance::Rejection);
        batch.push_draft(sequence, sequence.position() - 1..sequence.position(), &draft)?;
        drafts.push(draft);
    }
    let repeated =
        logits.to_device(&Device::Cpu)?.repeat((1, DRAFTED + 1))?.reshape(((), WIDTH))?;
    let rows = repeated.to_device(logits.device())?;
    median(|| {
        let mut sequences = sequences.to_vec();
        clock.on_host(|| {
            let verified = sampler.verify(&rows, &batch, &mut sequences, &drafts)?;
            Ok(verified.rows.into_iter().try_for_each(|row| row.map(drop))?)
        })
    })
}

/// The first round only warms up.
pub fn median(mut time: impl FnMut() -> Result<f64>) -> Result<f64> {
    let (_, started, mut times) = (time()?, Instant::now(), Vec::new());
    if is_stand_in() {
        return Ok(f64::NAN);
    }
    while times.is_empty() || (times.len() < ROUNDS && started.elapsed() < MOST_TIME) {
        times.push(time()?);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

/// Times work after emptying the card's cache.
pub struct Clock {
    yardstick: Yardstick,
    flush: Tensor,
}

impl Clock {
    pub fn new() -> Result<Self> {
        let bytes = if is_stand_in() { 1 << 16 } else { FLUSH_BYTES };
        let flush = Tensor::zeros(bytes / size_of::<bf16>(), DType::BF16, &test_device())?;
        Ok(Self { yardstick: Yardstick::new(flush.device())?, flush })
    }

    pub fn on_device<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
        (0..FLUSHES).try_for_each(|_| self.yardstick.read(&self.flush))?;
        let (time, result) = self.yardstick.time(work)?;
        Ok((time, result?))
    }

    fn on_host(&self, work: impl FnOnce() -> Result<()>) -> Result<f64> {
        self.yardstick.read(&self.flush)?;
        self.flush.device().synchronize()?;
        let started = Instant::now();
        work()?;
        Ok(1e6 * started.elapsed().as_secs_f64())
    }
}

fn checksum(logits: &Tensor) -> Result<u32> {
    let halves: Vec<bf16> = logits.flatten_all()?.to_vec1()?;
    let word = |pair: &[bf16]| u32::from(pair[0].to_bits()) | u32::from(pair[1].to_bits()) << 16;
    Ok(halves.chunks(2).map(word).fold(0, |all, word| all ^ word))
}

/// Each line is a workload, a batch, a peer and its microseconds, with tabs between.
pub fn read_peers(path: &Path) -> Result<PeerTimes> {
    let entry = |line: &str| {
        let [workload, batch, peer, time] = line.split('\t').collect::<Vec<_>>()[..] else {
            bail!("{line:?} is not four fields");
        };
        Ok(((workload.to_owned(), batch.parse()?, peer.to_owned()), time.parse()?))
    };
    let times: Result<PeerTimes> = runner::files::read_text(path)?.lines().map(entry).collect();
    times.with_context(|| format!("cannot read {}", path.display()))
}
