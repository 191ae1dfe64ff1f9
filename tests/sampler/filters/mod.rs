//! What all the tensor filters have in common. Each one's formula is tested beside its definition.

mod agreement;
mod chains;
mod inputs;
mod results;

use candle_core::{DType, Device, Tensor};
use sampling_engine::filters::{
    self, GreenTokens, PerRow, SynthIdBits, TimestampRules, TokenBias, kind,
};
use sampling_engine::watermark::{GreenList, SynthId};
use sampling_engine::{Error, Sampler, SamplingPath};
use sampling_ops::test_device;

use crate::{GONE, filtered, params, tensor};

type Filter = Box<dyn Fn(&Tensor) -> Result<Tensor, Error>>;

/// Every filter in both of its forms, on or off, for four tokens.
fn every_filter(on: bool, device: &Device) -> Result<Vec<Filter>, Error> {
    let mut filters = filters_in_form(false, on, device)?;
    filters.extend(filters_in_form(true, on, device)?);
    Ok(filters)
}

/// Each filter keeps its parameter tensors between calls.
fn filters_in_form(is_plain: bool, on: bool, device: &Device) -> Result<Vec<Filter>, Error> {
    macro_rules! form {
        ($filter:ident) => {
            if is_plain { filters::plain::$filter } else { filters::$filter }
        };
    }
    let pick = |if_on: f32, if_off: f32| if on { if_on } else { if_off };
    let allowed = filters::token_mask(&[if on { &[1][..] } else { &[0, 1, 2, 3] }], 4, device)?;
    let banned = filters::token_mask(&[if on { &[0][..] } else { &[] }], 4, device)?;
    let bias = TokenBias::new(&[[(0, pick(GONE, 0.0))]], 4, device)?;
    let seen = filters::token_counts(&[[0, 1]], 4, device)?;
    let counted = seen.clone();
    let repetition = PerRow::scalar(pick(2.0, 1.0), device)?;
    let (frequency, presence) =
        (PerRow::scalar(pick(1.0, 0.0), device)?, PerRow::scalar(pick(1.0, 0.0), device)?);
    let temperature = PerRow::scalar(pick(0.0, 1.0), device)?;
    let k = PerRow::scalar(usize::from(on), device)?;
    let (mass, ratio) =
        (PerRow::scalar(pick(0.5, 1.0), device)?, PerRow::scalar(pick(0.5, 0.0), device)?);
    let lengths = filters::repeat_lengths(&[[1, 1, 1, 1]], &[], 4, device)?;
    let dry = (
        PerRow::scalar(pick(1.0, 0.0), device)?,
        PerRow::scalar(2.0, device)?,
        PerRow::scalar(1, device)?,
    );
    let heat = (
        PerRow::scalar(0.0, device)?,
        PerRow::scalar(pick(9.0, 0.0), device)?,
        PerRow::scalar(1.0, device)?,
    );
    let smoothing = (PerRow::scalar(pick(0.3, 0.0), device)?, PerRow::scalar(2.0, device)?);
    macro_rules! cut {
        ($filter:ident, $on:literal, $off:literal) => {{
            let (value, min_keep) =
                (PerRow::scalar(pick($on, $off), device)?, PerRow::scalar(2, device)?);
            Box::new(move |z| form!($filter)(z, &value, Some(&min_keep)))
        }};
    }
    let unconditional = Tensor::new(&[0.5f32, -1.0, 2.0, 0.0], device)?;
    let scale = PerRow::scalar(pick(2.0, 1.0), device)?;
    let source = seen.clone();
    let source_penalty = PerRow::scalar(pick(2.0, 1.0), device)?;
    let stop_mask = filters::token_mask(&[[1]], 4, device)?;
    let growth = PerRow::scalar(pick(1.5, 1.0), device)?;
    let spared = filters::token_mask(&[[3]], 4, device)?;
    let xtc_threshold = PerRow::scalar(pick(0.15, 1.0), device)?;
    // A history that is too short has no green list, and a context that has come before has no bits.
    let green =
        GreenTokens::new(&GreenList::new(7), &[if on { &[1][..] } else { &[] }], 4, device)?;
    let bits =
        SynthIdBits::new(&SynthId::new(2, [5, 6]), &[if on { [1, 2] } else { [1, 1] }], 4, device)?;
    let mut filters: Vec<Filter> = vec![
        Box::new(move |z| form!(guidance)(z, &unconditional, &scale)),
        Box::new(move |z| form!(encoder_repetition_penalty)(z, &source, &source_penalty)),
        Box::new(move |z| form!(length_decay)(z, &stop_mask, &growth)),
        Box::new(move |z| form!(xtc_sparing)(z, &xtc_threshold, None, &spared)),
        Box::new(move |z| form!(green_list)(z, &green)),
        Box::new(move |z| form!(synth_id)(z, &bits)),
        Box::new(move |z| form!(dry)(z, &lengths, &dry.0, &dry.1, &dry.2)),
        Box::new(move |z| form!(dynamic_temperature)(z, &heat.0, &heat.1, &heat.2)),
        Box::new(move |z| form!(smoothing)(z, &smoothing.0, &smoothing.1)),
        cut!(top_n_sigma, 0.5, 0.0),
        cut!(top_h, 0.5, 0.0),
        cut!(top_h, 0.5, 1.0),
        cut!(top_a, 0.9, 0.0),
        cut!(tail_free, 0.1, 1.0),
        cut!(survivor_tail_free, 0.1, 1.0),
        cut!(eta_cutoff, 0.5, 0.0),
        cut!(epsilon_cutoff, 0.2, 0.0),
        cut!(typical_p, 0.3, 1.0),
        cut!(xtc, 0.15, 1.0),
        Box::new(move |z| form!(allow_tokens)(z, &allowed)),
        Box::new(move |z| form!(ban_tokens)(z, &banned)),
        Box::new(move |z| form!(logit_bias)(z, &bias)),
        Box::new(move |z| form!(repetition_penalty)(z, &seen, &repetition)),
        Box::new(move |z| form!(frequency_presence_penalty)(z, &counted, &frequency, &presence)),
        Box::new(move |z| form!(temperature)(z, &temperature)),
        Box::new(move |z| form!(top_k)(z, &k)),
        Box::new(move |z| form!(top_p)(z, &mass, None)),
        Box::new(move |z| form!(min_p)(z, &ratio, None)),
    ];
    // The selectors and the timestamp rules have no value for off.
    if on {
        let whisper =
            params("return_timestamps: true\nno_timestamps_token_id: 2\nstop_token_ids: [1]");
        let rules = TimestampRules::new(&whisper, &[[0]], device)?;
        filters.push(Box::new(move |z| form!(timestamp_rules)(z, &rules)));
        let (mu, target) = (PerRow::scalar(1.0, device)?, PerRow::scalar(0.2, device)?);
        let same_mu = mu.clone();
        filters.push(Box::new(move |z| form!(mirostat_v1)(z, &mu)));
        filters.push(Box::new(move |z| form!(mirostat_v2)(z, &same_mu)));
        filters.push(Box::new(move |z| form!(adaptive_p)(z, &target)));
    }
    Ok(filters)
}

#[test]
fn off_leaves_a_row_exactly_as_it_was() {
    // Metal reads a subnormal number as 0.
    let tiny = if test_device().is_metal() { f32::MIN_POSITIVE } else { 1e-40 };
    let rows = [
        [0.1, -7.3, GONE, 2.0],
        [f32::MAX, f32::MIN, 0.0, -tiny],
        [f32::INFINITY, 1.0, 2.0, GONE],
        [GONE; 4],
    ];
    for filter in every_filter(false, &test_device()).unwrap() {
        assert_eq!(filter(&tensor(&rows)).unwrap().to_vec2::<f32>().unwrap(), rows);
    }
}

#[test]
fn a_nan_stays_and_harms_no_other_row() {
    let clean = [1f32, 2.0, 0.5, -1.0];
    for filter in every_filter(true, &test_device()).unwrap() {
        let together = filter(&tensor(&[[f32::NAN, 2.0, 0.5, -1.0], clean]))
            .unwrap()
            .to_vec2::<f32>()
            .unwrap();
        assert!(together[0][0].is_nan());
        assert_ne!(together[1], clean);
        assert_eq!(together[1], filter(&tensor(&clean)).unwrap().to_vec1::<f32>().unwrap());
    }
}

#[test]
fn half_precision_views_and_empty_batches_come_back_as_f32() {
    let logits = tensor(&[[9f32, 9.0], [1.0, 4.0], [2.0, 3.0], [0.5, 2.0], [-1.0, 1.0]]);
    let view = |dtype| logits.to_dtype(dtype).unwrap().narrow(0, 1, 4).unwrap().t().unwrap();
    for filter in every_filter(true, &test_device()).unwrap() {
        let expected =
            filter(&view(DType::F32).contiguous().unwrap()).unwrap().to_vec2::<f32>().unwrap();
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            assert_eq!(filter(&view(dtype)).unwrap().to_vec2::<f32>().unwrap(), expected);
        }
        assert_eq!(filter(&view(DType::F16).narrow(0, 0, 0).unwrap()).unwrap().dims(), [0, 4]);
    }
}

#[test]
fn a_divisor_near_the_largest_number_gives_the_right_quotient() {
    let device = test_device();
    let logits = tensor(&[3e38f32, 1.5e38, 0.0]);
    let counts = filters::token_counts(&[[0, 1]], 3, &device).unwrap();
    for divided in [
        filters::temperature(&logits, &PerRow::scalar(3e38, &device).unwrap()).unwrap(),
        filters::repetition_penalty(&logits, &counts, &PerRow::scalar(3e38, &device).unwrap())
            .unwrap(),
        filters::plain::temperature(&logits, &PerRow::scalar(3e38, &device).unwrap()).unwrap(),
        filters::plain::repetition_penalty(
            &logits,
            &counts,
            &PerRow::scalar(3e38, &device).unwrap(),
        )
        .unwrap(),
        sampling_engine::compat::apply_repeat_penalty(&logits, 3e38, &[0, 1]).unwrap(),
    ] {
        approx::assert_relative_eq!(
            divided.to_vec1::<f32>().unwrap()[..],
            [1.0, 0.5, 0.0],
            epsilon = 1e-6
        );
    }
}

/// Where GPUs differ from the CPU is at the ends of the range: in where a reduction starts, and in fast maths.
#[cfg(any(feature = "cuda", feature = "metal"))]
#[test]
fn infinite_and_huge_logits_give_what_they_give_on_the_cpu() {
    let values = [GONE, f32::MIN, -2e38, -1.3, 0.0, 2.1, 1e38, f32::MAX, f32::INFINITY];
    let mut rows = Vec::new();
    for first in values {
        for second in values {
            rows.extend(values.map(|third| [first, second, third, second]));
        }
    }
    let rows: Vec<Vec<f32>> = rows.into_iter().map(Vec::from).collect();
    let [on_cpu, on_device] = [Device::Cpu, test_device()].map(|device| {
        let logits = Tensor::new(rows.clone(), &device).unwrap();
        let mut filters = every_filter(true, &device).unwrap();
        filters.push(Box::new(filters::probabilities));
        filters.push(Box::new(filters::resolve_infinities));
        filters.push(Box::new(filters::remove_invalid_values));
        filters.push(Box::new(filters::plain::probabilities));
        filters.push(Box::new(filters::plain::resolve_infinities));
        filters.push(Box::new(filters::plain::remove_invalid_values));
        Vec::from_iter(
            filters.iter().map(|filter| filter(&logits).unwrap().to_vec2::<f32>().unwrap()),
        )
    });
    let mut faults = Vec::new();
    for (number, (wanted, got)) in on_cpu.iter().zip(&on_device).enumerate() {
        for (row, (wanted, got)) in rows.iter().zip(wanted.iter().zip(got)) {
            if approx::relative_ne!(got[..], wanted[..], epsilon = 1e-5, max_relative = 1e-5) {
                faults.push(format!("filter {number} on {row:?}: {got:?}, and the CPU {wanted:?}"));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn tied_infinite_logits_are_cut_as_tied_finite_ones_are() {
    let device = test_device();
    let tfs = PerRow::scalar(0.9, &device).unwrap();
    let mu = PerRow::scalar(0.5, &device).unwrap();
    let [infinite, finite] = [f32::INFINITY, f32::MAX].map(|top| {
        let logits = tensor(&[top, 1.0, top, top, 0.0]);
        [
            filters::tail_free(&logits, &tfs, None),
            filters::mirostat_v1(&logits, &mu),
            filters::plain::tail_free(&logits, &tfs, None),
            filters::plain::mirostat_v1(&logits, &mu),
        ]
        .map(|cut| cut.unwrap().gt(GONE).unwrap().to_vec1::<u8>().unwrap())
    });
    assert_eq!(infinite, finite);
    assert!(finite.iter().all(|kept| kept.contains(&0)));
}

/// The tensor path makes these filters' tables from a job, so their public constructors need a test of their own.
#[test]
fn the_filters_that_read_a_history_give_the_kernels_row() {
    const WIDTH: usize = 300;
    const PROMPT: [u32; 2] = [4, 9];
    let device = test_device();
    let logits = tensor(crate::toy::logits(&[], WIDTH));
    let sampler = Sampler::builder(WIDTH).path(SamplingPath::Host).build();
    let whisper = "return_timestamps: true\nno_timestamps_token_id: 200\nstop_token_ids: [190]";
    for output in [&[][..], &[205], &[205, 3], &[205, 3, 210], &[205, 3, 210, 210], &[3, 3, 3]] {
        let green =
            GreenTokens::new(&GreenList::new(7), &[[&PROMPT, output].concat()], WIDTH, &device);
        let bits = SynthIdBits::new(&SynthId::new(3, [5, 6, 7]), &[output], WIDTH, &device);
        let rules = TimestampRules::new(&params(whisper), &[output], &device);
        for (settings, row) in [
            (
                "watermarking_config: {hashing_key: 7}",
                filters::green_list(&logits, &green.unwrap()),
            ),
            (
                "watermarking_config: {ngram_len: 3, keys: [5, 6, 7]}",
                filters::synth_id(&logits, &bits.unwrap()),
            ),
            (whisper, filters::timestamp_rules(&logits, &rules.unwrap())),
        ] {
            let mut sequence = sampler.sequence(&params(settings), &PROMPT).unwrap();
            for &token in output {
                sequence.push(token).unwrap();
            }
            let wanted = filtered(&sampler, &logits, &sequence, Default::default());
            approx::assert_relative_eq!(
                row.unwrap().to_vec1::<f32>().unwrap()[..],
                wanted[..],
                epsilon = 1e-4
            );
        }
    }
}

#[test]
fn bad_arguments_are_named() {
    fn message<T>(result: Result<T, Error>) -> String {
        result.err().unwrap().to_string()
    }
    let logits = tensor(&[[0f32; 4]; 3]);
    let timestamp_rules = |id: u32, outputs: usize| {
        let settings = params(&format!(
            "return_timestamps: true\nno_timestamps_token_id: {id}\nstop_token_ids: [1]"
        ));
        TimestampRules::new(&settings, &vec![[0]; outputs], &test_device()).unwrap()
    };
    let unmarked_bits =
        SynthIdBits::new(&SynthId::new(2, [5]), &[[1, 1]], 5, &test_device()).unwrap();
    for (got, expected) in [
        (
            message(PerRow::<kind::TopP>::new(&[0.5, 1.5], &test_device())),
            "top_p is 1.5, but must be from 0 to 1",
        ),
        (
            message(PerRow::<kind::MinKeep>::scalar(0, &test_device())),
            "min_keep is 0, but must be a whole number, at least 1",
        ),
        (
            message(filters::top_k(&logits, &PerRow::new(&[1, 2], &test_device()).unwrap())),
            "top_k has shape [2], but must be [1] or [3], to fit the logits",
        ),
        (
            message(filters::ban_tokens(&logits, &tensor(&[0u8; 5]))),
            "mask has shape [5], but must be [4] or [3, 4], to fit the logits",
        ),
        (
            message(filters::guidance(
                &logits,
                &tensor(&[0f32; 5]),
                &PerRow::scalar(2.0, &test_device()).unwrap(),
            )),
            "unconditional has shape [5], but must be [4] or [3, 4], to fit the logits",
        ),
        (
            message(filters::guidance(
                &logits,
                &tensor(&[0u32; 4]),
                &PerRow::scalar(2.0, &test_device()).unwrap(),
            )),
            "unconditional has dtype u32, but must be f32, bf16 or f16",
        ),
        (
            message(filters::timestamp_rules(&logits, &timestamp_rules(4, 1))),
            "no_timestamps_token_id has token id 4, but ids must be below the vocabulary size, 4",
        ),
        (
            message(filters::timestamp_rules(&logits, &timestamp_rules(2, 2))),
            "the number of outputs is 2, but must be 1, or one for each of the 3 row(s)",
        ),
        (
            message(filters::synth_id(&logits, &unmarked_bits)),
            "the bits' vocab_size is 5, but must be 4, to fit the logits",
        ),
        (
            message(PerRow::<kind::LengthGrowth>::scalar(-1.0, &test_device())),
            "growth is -1.0, but must be finite and at least 0",
        ),
        (message(filters::ban_tokens(&logits, &logits)), "mask has dtype f32, but must be u8"),
        (
            message(filters::token_mask(&[[4]], 4, &test_device())),
            "the mask has token id 4, but ids must be below the vocabulary size, 4",
        ),
        (
            message(TokenBias::new(&[[(1, 1.0), (1, 2.0)]], 4, &test_device())),
            "logit_bias has token id 1 more than once",
        ),
        (
            message(filters::greedy(&tensor(&[1u32]))),
            "logits has dtype u32, but must be f32, bf16 or f16",
        ),
        (
            message(filters::greedy(&tensor(1f32))),
            "logits has shape [], but must be [vocab] or [rows, vocab]",
        ),
    ] {
        assert_eq!(got, expected);
    }
}
