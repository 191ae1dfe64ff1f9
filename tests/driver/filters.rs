//! What a filter asks of the driver, and filters in a CUDA graph.

use candle_core::cuda::cudarc::driver::CudaGraph;
use candle_core::cuda::cudarc::driver::sys::CUgraphInstantiate_flags;
use candle_core::cuda::cudarc::driver::sys::CUresult::{CUDA_ERROR_INVALID_PTX, CUDA_SUCCESS};
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use candle_core::{DType, Device, Tensor};
use sampling_engine::filters::{self, Chain, DrawSeed, PerRow, SynthIdBits, kind};
use sampling_engine::watermark::SynthId;
use sampling_engine::{Error, SamplingParams};

use crate::filter_list::{self, SYNTH_ID};
use crate::stand_in::{is_alone, set_result_of_loads, take_counts};

const GONE: f32 = f32::NEG_INFINITY;
const WIDTH: usize = 5000;

fn two_rows(device: &Device) -> Tensor {
    let logits = (0..2 * WIDTH).map(|at| (at * 7919 % 1009) as f32 / 50.0);
    Tensor::from_vec(logits.collect(), (2, WIDTH), device).unwrap().to_dtype(DType::BF16).unwrap()
}

/// Captures what `work` queues, and returns the graph with the result of `work`.
fn capture<T>(device: &Device, work: impl FnOnce() -> T) -> (CudaGraph, T) {
    let stream = device.as_cuda_device().unwrap().cuda_stream();
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let result = work();
    (stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap(), result)
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_filter_is_one_small_upload_and_at_most_three_launches_and_a_plain_form_uploads_no_row() {
    let logits = two_rows(&Device::new_cuda(0).unwrap());
    filters::greedy(&logits).unwrap();
    for filter in filter_list::all(&logits, &[3, 4, 5, 6, 7]).unwrap() {
        take_counts();
        (filter.fast)(&logits).unwrap();
        let fast = take_counts();
        let (name, calls) = (filter.name, &fast.calls);
        assert_eq!([calls.downloads, calls.waits, calls.pinned_allocations], [0; 3], "{name}");
        if name != SYNTH_ID {
            assert_eq!([calls.uploads, calls.candles_launches, calls.copies], [1, 0, 0], "{name}");
            assert!(calls.launches <= 3 && fast.uploaded_bytes < 1024, "{name}: {fast:?}");
        }

        (filter.plain)(&logits).unwrap();
        let plain = take_counts();
        assert_eq!(plain.calls.downloads, 0, "{name}");
        // A request's history is on the host, and its plain form has to make tables of that.
        if name != "chat, from its request" {
            assert!(plain.largest_upload < WIDTH as u64, "{name}: {plain:?}");
        }
        println!(
            "{name}: {} launches, and {} as plain ops",
            calls.launches + calls.candles_launches,
            plain.calls.candles_launches
        );
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_chain_is_split_only_past_its_limits_and_synth_id_grows_with_its_keys() {
    let device = Device::new_cuda(0).unwrap();
    let logits = two_rows(&device);
    filters::greedy(&logits).unwrap();
    let launches = |chain: Chain| {
        take_counts();
        chain.apply(&logits).unwrap();
        let calls = take_counts().calls;
        calls.launches + calls.candles_launches
    };
    let ban =
        |chain: Chain, id| chain.ban_tokens(&filters::token_mask(&[[id]], WIDTH, &device).unwrap());
    let with_tables = |count: u32| (0..count).fold(Chain::new(), ban).greedy();
    assert_eq!([9, 10].map(with_tables).map(launches), [3, 6]);

    let heat = PerRow::scalar(1.5, &device).unwrap();
    let with_filters = |count| (0..count).fold(Chain::new(), |chain, _| chain.temperature(&heat));
    assert_eq!([59, 60].map(with_filters).map(launches), [3, 6]);

    let with_keys = |count: i64| {
        let mark = SynthId::new(3, 0..count);
        Chain::new().synth_id(&SynthIdBits::new(&mark, &[[4, 9]], WIDTH, &device).unwrap())
    };
    assert_eq!([1, 9].map(with_keys).map(launches), [45 + 31, 45 + 9 * 31]);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_replay_reads_the_logits_and_the_tables_as_they_then_are() {
    let device = Device::new_cuda(0).unwrap();
    let logits = two_rows(&device);
    let mask = filters::token_mask(&[[0]], WIDTH, &device).unwrap();
    // The biases make the program longer than one launch's arguments can hold.
    let request = SamplingParams::builder()
        .logit_bias((0..600).map(|id| (id, 0.01 * id as f32)))
        .build()
        .unwrap();
    let k = PerRow::new(&[3, 2000], &device).unwrap();
    let mut chain = Chain::from_params(&[request], WIDTH).unwrap().ban_tokens(&mask).top_k(&k);
    let output = chain.apply(&logits).unwrap();
    let ids = filters::first_ranks(&output, 2).unwrap().ids;

    let (graph, ()) = capture(&device, || {
        let filtered = chain.apply(&logits).unwrap();
        ids.slice_set(&filters::first_ranks(&filtered, 2).unwrap().ids, 0, 0).unwrap();
        output.slice_set(&filtered, 0, 0).unwrap();
    });
    for round in 1..3 {
        logits.slice_set(&logits.roll(round, 1).unwrap().contiguous().unwrap(), 0, 0).unwrap();
        let leader = filters::first_ranks(&chain.apply(&logits).unwrap(), 1).unwrap().ids;
        let banned = leader.to_vec2::<u32>().unwrap().concat();
        mask.slice_set(&filters::token_mask(&[banned], WIDTH, &device).unwrap(), 0, 0).unwrap();

        let wanted = chain.apply(&logits).unwrap();
        assert_ne!(output.to_vec2::<f32>().unwrap(), wanted.to_vec2::<f32>().unwrap());
        graph.launch().unwrap();
        assert_eq!(output.to_vec2::<f32>().unwrap(), wanted.to_vec2::<f32>().unwrap());
        let wanted_ids = filters::first_ranks(&wanted, 2).unwrap().ids;
        assert_eq!(ids.to_vec2::<u32>().unwrap(), wanted_ids.to_vec2::<u32>().unwrap());
    }

    let other_k = PerRow::<kind::TopK>::scalar(1, &device).unwrap();
    assert!(matches!(chain.set(&other_k), Err(Error::Captured)));
    assert!(matches!(chain.set_params(&[]), Err(Error::Captured)));
    assert!(matches!(chain.set_histories(&[([1], [2])]), Err(Error::Captured)));
    chain.clone().set(&other_k).unwrap();
}

#[test]
#[ignore = "needs the stand-in driver"]
fn what_a_graph_cannot_replay_is_refused_before_it_queues_anything() {
    if !is_alone(|| ()) {
        return;
    }
    let device = Device::new_cuda(0).unwrap();
    let logits = two_rows(&device);
    let bits = SynthIdBits::new(&SynthId::new(2, [5]), &[[1]], WIDTH, &device).unwrap();
    let refusal = |call: &dyn Fn() -> Result<Tensor, Error>| {
        take_counts();
        let error = capture(&device, call).1.unwrap_err();
        assert_eq!(take_counts().calls, Default::default());
        error
    };
    assert!(matches!(refusal(&|| filters::greedy(&logits)), Error::CapturingFirstFilter));
    filters::greedy(&logits).unwrap();
    for draw in [filters::draw, filters::plain::draw] {
        assert!(matches!(refusal(&|| draw(&logits, &[DrawSeed::new(1, 0)])), Error::Capturing));
    }
    assert!(matches!(refusal(&|| filters::synth_id(&logits, &bits)), Error::Capturing));
    assert!(matches!(
        refusal(&|| filters::greedy(&logits.t()?)),
        Error::Shape { name: "logits", .. }
    ));
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_card_with_no_kernel_runs_the_plain_forms_outside_a_graph() {
    if !is_alone(|| ()) {
        return;
    }
    let device = Device::new_cuda(0).unwrap();
    let logits = Tensor::new(&[1f32, 3.0, 2.0], &device).unwrap();
    // candle loads its own kernels at their first use, and those loads must succeed.
    filters::plain::greedy(&logits).unwrap();
    set_result_of_loads(CUDA_ERROR_INVALID_PTX);
    let kept = filters::greedy(&logits).unwrap();
    set_result_of_loads(CUDA_SUCCESS);
    assert_eq!(kept.to_vec1::<f32>().unwrap(), [GONE, 3.0, GONE]);
    assert_eq!(take_counts().calls.launches, 0);
    assert!(matches!(capture(&device, || filters::greedy(&logits)).1, Err(Error::Fallback(_))));
}

#[test]
#[ignore = "needs the stand-in driver"]
fn an_argument_on_another_device_is_named() {
    let logits = two_rows(&Device::new_cuda(0).unwrap());
    for other in [Device::Cpu, Device::new_cuda(0).unwrap()] {
        let mask = filters::token_mask(&[[0]], WIDTH, &other).unwrap();
        let error = filters::ban_tokens(&logits, &mask).unwrap_err().to_string();
        assert!(error.starts_with("device mismatch in mask"), "{error}");
        let error =
            filters::top_k(&logits, &PerRow::scalar(1, &other).unwrap()).unwrap_err().to_string();
        assert!(error.starts_with("device mismatch in top_k"), "{error}");
    }
}
