//! The ops that come after the filters: the softmax, the draw, the first ranks and logprobs.

use candle_core::{DType, Tensor};
use proptest::prelude::*;
use proptest::sample::select;
use sampling_engine::filters::{self, DrawSeed, NO_TOKEN, plain};
use sampling_engine::{Error, Sampler};
use sampling_reference::strategies::dtypes;
use sampling_reference::{check, values};

use super::agreement::{is_close, shapes};
use super::inputs::Inputs;
use crate::{GONE, params, real_logits, tensor};

fn flat(floats: &Tensor) -> Vec<f32> {
    values(&floats.flatten_all().unwrap())
}

fn ids_of(ids: &Tensor) -> Vec<u32> {
    ids.flatten_all().unwrap().to_vec1().unwrap()
}

fn agree(got: &Tensor, wanted: &Tensor) -> bool {
    got.dims() == wanted.dims()
        && flat(got).into_iter().zip(flat(wanted)).all(|(got, wanted)| is_close(got, wanted))
}

#[test]
fn each_result_agrees_with_its_plain_form() {
    let counts = select(vec![1, 2, 5, 40, 1024, 1025, usize::MAX]);
    check(
        300,
        (shapes(), dtypes(), counts, any::<u64>()),
        |((rows, width), dtype, count, seed)| {
            let mut inputs = Inputs::new(seed, (rows, width), 1.0);
            let logits = inputs.logits(dtype);

            // Small probabilities would all be close, so they are scaled up first.
            let [got, wanted] = [filters::probabilities, plain::probabilities]
                .map(|form| form(&logits).unwrap() * 1e6);
            prop_assert!(agree(&got?, &wanted?));

            let seeds = [DrawSeed::new(seed, 3)];
            prop_assert_eq!(
                ids_of(&filters::draw(&logits, &seeds)?),
                ids_of(&plain::draw(&logits, &seeds)?)
            );

            let got = filters::first_ranks(&logits, count.min(width))?;
            let wanted = plain::first_ranks(&logits, count.min(width))?;
            prop_assert_eq!(got.ids.to_vec2::<u32>()?, wanted.ids.to_vec2::<u32>()?);
            prop_assert_eq!(flat(&got.logits), flat(&wanted.logits));

            let ids = inputs.ids(rows, count.min(300));
            prop_assert!(agree(
                &filters::logprobs(&logits, &ids)?,
                &plain::logprobs(&logits, &ids)?
            ));
            Ok(())
        },
    );
}

#[test]
fn a_draw_gives_the_token_of_a_sampler_with_the_same_seed() {
    let logits = real_logits("smollm2");
    let (rows, width) = logits.dims2().unwrap();
    let sampler = Sampler::new(width);
    let settings = params("seed: 11\ntemperature: 1.5");
    let first = sampler.sequence(&settings, &[4, 5, 6]).unwrap();
    let sequences: Vec<_> = (0..rows as u32).map(|row| first.fork(2 + row)).collect();
    let samples = sampler.sample(&logits, &sequences).unwrap();
    let wanted: Vec<u32> = samples.into_iter().map(|sample| sample.unwrap().token).collect();

    let filtered = filters::Chain::from_params(&[settings], width).unwrap().apply(&logits).unwrap();
    let seed = DrawSeed::new(11, 3);
    let each: Vec<DrawSeed> = (0..rows as u32).map(|row| seed.with_stream(2 + row)).collect();
    for seeds in [&each[..], &each[..1]] {
        assert_eq!(ids_of(&filters::draw(&filtered, seeds).unwrap()), wanted);
    }
    assert_ne!(ids_of(&filters::draw(&filtered, &[DrawSeed::new(11, 4)]).unwrap()), wanted);
}

#[test]
fn a_row_with_no_token_gives_no_token_and_harms_no_other_row() {
    let logits = tensor(&[[f32::NAN, 1.0], [GONE, GONE], [GONE, 0.0], [f32::INFINITY, 9.0]]);
    for draw in [filters::draw, plain::draw] {
        let tokens = draw(&logits, &[DrawSeed::new(1, 0)]).unwrap();
        assert_eq!(ids_of(&tokens), [NO_TOKEN, NO_TOKEN, 1, 0]);
        assert_eq!(flat(&filters::logprobs(&logits, &tokens).unwrap()), [GONE, GONE, 0.0, 0.0]);
    }
}

#[test]
fn the_first_ranks_of_a_wide_row_are_those_of_a_sort() {
    let row = real_logits("smollm2").get(0).unwrap();
    let logits = values(&row);
    let mut sorted: Vec<u32> = (0..logits.len() as u32).collect();
    sorted.sort_by(|&a, &b| logits[b as usize].partial_cmp(&logits[a as usize]).unwrap());
    for count in [20, 5000] {
        assert_eq!(ids_of(&filters::first_ranks(&row, count).unwrap().ids), sorted[..count]);
    }
}

#[test]
fn results_have_the_shape_of_a_vector_and_of_an_empty_batch() {
    let batch = tensor(&[[1f32, 2.0, 3.0]]).to_dtype(DType::BF16).unwrap();
    let seeds = [DrawSeed::new(1, 0)];
    for (logits, leading) in
        [(batch.get(0).unwrap(), &[][..]), (batch.narrow(0, 0, 0).unwrap(), &[0])]
    {
        for tokens in [filters::draw, plain::draw].map(|draw| draw(&logits, &seeds).unwrap()) {
            assert_eq!((tokens.dims(), tokens.dtype()), (leading, DType::U32));
            for logprobs in [filters::logprobs, plain::logprobs] {
                assert_eq!(logprobs(&logits, &tokens).unwrap().dims(), leading);
            }
        }
        for ranks in
            [filters::first_ranks, plain::first_ranks].map(|form| form(&logits, 2).unwrap())
        {
            assert_eq!([ranks.ids.dims(), ranks.logits.dims()], [&[leading, &[2]].concat()[..]; 2]);
            assert_eq!(filters::logprobs(&logits, &ranks.ids).unwrap().dims(), ranks.ids.dims());
        }
    }
}

#[test]
fn bad_arguments_are_named_by_both_forms() {
    fn message<T>(results: [Result<T, Error>; 2]) -> String {
        let [fast, plain] = results.map(|result| result.err().unwrap().to_string());
        assert_eq!(fast, plain);
        fast
    }
    let logits = tensor(&[[0f32; 4]; 3]);
    let ranks = |count| {
        message([filters::first_ranks, plain::first_ranks].map(|form| form(&logits, count)))
    };
    assert_eq!(ranks(0), "the number of ranks is 0, but must be from 1 to the logits' width, 4");
    assert_eq!(ranks(5), "the number of ranks is 5, but must be from 1 to the logits' width, 4");
    assert_eq!(
        message([filters::draw, plain::draw].map(|form| form(&logits, &[DrawSeed::new(1, 0); 2]))),
        "seeds has shape [2], but must be [1] or [3], to fit the logits"
    );
    let logprobs =
        |ids: Tensor| message([filters::logprobs, plain::logprobs].map(|form| form(&logits, &ids)));
    assert_eq!(
        logprobs(tensor(&[0u32; 2])),
        "ids has shape [2], but must be [3] or [3, count], to fit the logits"
    );
    assert_eq!(logprobs(tensor(&[0f32; 3])), "ids has dtype f32, but must be u32 or i64");
}
