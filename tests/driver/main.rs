//! The CUDA launcher, through what only the stand-in driver can count or break.
//! A test of first use, or of what is allocated, has a card of its own.

mod foreign;
mod stand_in;

use std::sync::Arc;

use candle_core::cuda::cudarc::driver::sys::CUgraphInstantiate_flags;
use candle_core::cuda::cudarc::driver::sys::CUresult::{
    CUDA_ERROR_INVALID_PTX, CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS,
};
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use candle_core::{DType, Device, DeviceLocation, Tensor};
use sampling_engine::sharded::{Collective, ShardedSampler};
use sampling_engine::speculation::{Acceptance, Draft, Relaxed};
use sampling_engine::{Batch, BoxError, Error, Sampler, SamplingParams, SamplingPath, Sequence};
use stand_in::{Calls, set_results, take_counts};

/// All that a step asks of the driver, once its card has had one as large.
const STEP: Calls = Calls {
    launches: 2,
    uploads: 1,
    downloads: 1,
    copies: 0,
    allocations: 0,
    pinned_allocations: 0,
    waits: 1,
    modules: 0,
};

/// Logits whose likeliest token is 1, and a greedy sequence.
fn one_row(device: &Device) -> (Tensor, [Sequence; 1]) {
    let greedy = SamplingParams::builder().temperature(0.0).build().unwrap();
    let logits = Tensor::new(&[0f32, 2.0, 1.0], device).unwrap();
    (logits, [Sampler::new(3).sequence(&greedy, &[]).unwrap()])
}

fn draw(sampler: &Sampler, device: &Device) -> Result<u32, Error> {
    let (logits, sequences) = one_row(device);
    Ok(sampler.sample(&logits, &sequences)?.remove(0).unwrap().token)
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_step_is_one_upload_two_launches_and_one_download_and_submit_does_not_wait() {
    let (sampler, device) = (Sampler::new(3), Device::new_cuda(6).unwrap());
    let (logits, sequences) = one_row(&device);
    sampler.warm_up(&device).unwrap();
    take_counts();

    let pending = sampler.submit(&logits, &sequences, &[]).unwrap();
    assert_eq!(take_counts().calls, Calls { allocations: 1, waits: 0, ..STEP });
    assert_eq!(pending.wait(&sequences).unwrap().remove(0).unwrap().token, 1);
    assert_eq!(take_counts().calls, Calls { waits: 1, ..Calls::default() });

    // A list of rows is read in place too.
    let (rows, both) = ([logits.clone(), one_row(&device).0], [&sequences[0]; 2]);
    take_counts();
    sampler.sample_with(&rows[..], both, &[]).unwrap();
    assert_eq!(take_counts().calls, STEP);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_verification_is_one_step_and_reads_back_no_distribution() {
    const WIDTH: usize = 5000;
    let (sampler, device) = (Sampler::new(WIDTH), Device::new_cuda(7).unwrap());
    let peaked =
        |height: f32| Vec::from_iter((0..WIDTH).map(|id| if id == 9 { height } else { 0.0 }));
    let logits = Tensor::new(vec![peaked(40.0); 10], &device).unwrap();
    let drafted_from = Tensor::new(peaked(1.0), &device).unwrap();
    let params =
        SamplingParams::builder().top_p(0.9).presence_penalty(0.1).logprobs(2).build().unwrap();
    sampler.warm_up(&device).unwrap();

    for acceptance in
        [Acceptance::Match, Acceptance::Rejection, Acceptance::Relaxed(Relaxed::default())]
    {
        let mut sequences = [1, 2].map(|token| sampler.sequence(&params, &[token]).unwrap());
        let draft = |tokens: [u32; 4]| {
            Draft::new(tokens)
                .acceptance(acceptance)
                .with_probabilities(vec![drafted_from.clone(); 4])
        };
        let (drafts, mut batch) = ([draft([9; 4]), draft([9, 9, 77, 9])], Batch::new());
        sequences
            .iter()
            .zip(&drafts)
            .for_each(|(it, draft)| batch.push_draft(it, 0..1, draft).unwrap());
        take_counts();
        let verified = sampler.verify(&logits, &batch, &mut sequences, &drafts).unwrap();
        let counts = take_counts();
        assert!(counts.downloaded_bytes < 2000, "{counts:?}");
        assert_eq!(counts.calls, STEP, "{acceptance:?}");
        assert_eq!((verified.offsets(), verified.tokens()), (vec![0, 5, 8], vec![9; 8]));
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn one_real_row_fills_the_card_and_is_read_about_once() {
    const WIDTH: usize = 131_072;
    let (sampler, device) = (Sampler::new(WIDTH), Device::new_cuda(0).unwrap());
    let real = runner::logits_file::read("tests/data/logits/xlmr.safetensors".as_ref()).unwrap();
    let row = real.get(0).unwrap().to_dtype(DType::BF16).unwrap().to_device(&device).unwrap();
    let params = SamplingParams::builder().temperature(0.8).top_k(40).top_p(0.95).build().unwrap();
    sampler.warm_up(&device).unwrap();
    take_counts();
    sampler.sample(&row, [&sampler.sequence(&params, &[]).unwrap()]).unwrap().remove(0).unwrap();
    let counts = take_counts();
    assert!(
        counts.groups >= 128 && (1.0..=1.15).contains(&(counts.loads as f64 / WIDTH as f64)),
        "{counts:?}"
    );
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_shard_stays_on_its_card() {
    const WIDTH: usize = 100_000;
    struct Alone;
    impl Collective for Alone {
        fn rank(&self) -> usize {
            0
        }
        fn ranks(&self) -> usize {
            1
        }
        fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
            all.copy_from_slice(own);
            Ok(())
        }
    }
    let device = Device::new_cuda(0).unwrap();
    let row = Vec::from_iter((0..WIDTH).map(|id| -((id * 7919 % WIDTH) as f32).sqrt()));
    let logits = Tensor::new(row, &device).unwrap();
    let mut sharded = ShardedSampler::new(Sampler::new(WIDTH), Alone, 0..WIDTH).unwrap();
    sharded.sampler().warm_up(&device).unwrap();
    let plain = || SamplingParams::builder().temperature(0.8);
    for params in [plain(), plain().top_p(0.9), plain().top_k(40).logprobs(5)] {
        let sequence = sharded.sequence(&params.build().unwrap(), &[]).unwrap();
        let wanted = sharded.sampler().sample(&logits, [&sequence]).unwrap().remove(0).unwrap();
        take_counts();
        let got = sharded.sample(&logits, [&sequence], &[]).unwrap().remove(0).unwrap();
        assert!(
            got.token == wanted.token && take_counts().downloaded_bytes < 4 * WIDTH as u64 / 100
        );
    }
    assert_eq!(sharded.sampler().row_counts().cpu, 0);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_call_during_graph_capture_is_refused_before_it_queues_anything() {
    let device = Device::new_cuda(0).unwrap();
    let (stream, (logits, sequences)) =
        (device.as_cuda_device().unwrap().cuda_stream(), one_row(&device));
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    for path in [SamplingPath::Fused, SamplingPath::Host] {
        let sampler = Sampler::builder(3).path(path).build();
        assert!(matches!(sampler.sample(&logits, &sequences), Err(Error::Capturing)));
        assert!(matches!(sampler.submit(&logits, &sequences, &[]), Err(Error::Capturing)));
        assert!(matches!(sampler.warm_up(&device), Err(Error::Capturing)));
    }
    stream.end_capture(CUgraphInstantiate_flags(0)).unwrap();
    assert_eq!(draw(&Sampler::new(3), &device).unwrap(), 1);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn wait_waits_for_nothing_that_was_queued_later() {
    let (sampler, device) = (Sampler::new(3), Device::new_cuda(1).unwrap());
    let (logits, sequences) = one_row(&device);
    let pending = sampler.submit(&logits, &sequences, &[]).unwrap();
    let stream = device.as_cuda_device().unwrap().cuda_stream();
    let _later = logits.copy().unwrap();
    let later = stream.record_event(None).unwrap();
    pending.wait(&sequences).unwrap();
    assert!(!later.is_complete());
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_card_compiles_once_for_all_its_devices_and_keeps_none_alive() {
    take_counts();
    for open in [Device::new_cuda, Device::new_cuda_with_stream, Device::new_cuda] {
        let (sampler, device) = (Sampler::new(3), open(2).unwrap());
        let (logits, sequences) = one_row(&device);
        let rows = sampler.submit(&logits, &sequences, &[]).unwrap().wait(&sequences).unwrap();
        assert_eq!((rows[0].as_ref().unwrap().token, sampler.row_counts().gpu), (1, 1));

        let context = Arc::downgrade(device.as_cuda_device().unwrap().cuda_stream().context());
        drop((logits, device));
        assert_eq!(context.strong_count(), 0);
    }
    assert_eq!(take_counts().calls.modules, 1);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn running_out_of_memory_at_first_use_is_not_remembered() {
    let (sampler, device) = (Sampler::new(3), Device::new_cuda(3).unwrap());
    take_counts();
    for results in
        [(CUDA_SUCCESS, CUDA_ERROR_OUT_OF_MEMORY), (CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS)]
    {
        set_results(results.0, results.1);
        assert!(sampler.warm_up(&device).unwrap_err().to_string().contains("OUT_OF_MEMORY"));
    }
    set_results(CUDA_SUCCESS, CUDA_SUCCESS);
    assert_eq!((draw(&sampler, &device).unwrap(), sampler.row_counts().gpu), (1, 1));
    assert_eq!(take_counts().calls.modules, 1);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_fall_back_is_visible_and_when_strict_is_an_error() {
    let (lenient, device) = (Sampler::new(3), Device::new_cuda(4).unwrap());
    set_results(CUDA_SUCCESS, CUDA_ERROR_INVALID_PTX);
    assert_eq!(lenient.last_fallback(), None);
    assert_eq!((draw(&lenient, &device).unwrap(), lenient.row_counts().cpu), (1, 1));
    let fallback = lenient.last_fallback().unwrap();
    assert_eq!(fallback.device, DeviceLocation::Cuda { gpu_id: 4 });
    assert!(fallback.reason.contains("INVALID_PTX"), "{fallback}");

    set_results(CUDA_SUCCESS, CUDA_SUCCESS);
    let strict = Sampler::builder(3).strict_gpu(true).build();
    assert!(matches!(draw(&strict, &device), Err(Error::Fallback(error)) if error == fallback));
    assert!(matches!(lenient.warm_up(&device), Err(Error::Fallback(error)) if error == fallback));
    assert_eq!((draw(&strict, &Device::Cpu).unwrap(), strict.row_counts().cpu), (1, 1));
}

#[test]
#[ignore = "needs the stand-in driver"]
fn candles_own_kernels_are_refused() {
    let (logits, _) = one_row(&Device::new_cuda(5).unwrap());
    assert!(logits.exp().unwrap_err().to_string().contains("NOT_SUPPORTED"));
}
