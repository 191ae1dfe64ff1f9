//! Whatever was done to a guided sequence, its mask is that of a new one with the same output.

#![no_main]

use std::sync::LazyLock;

use candle_core::{DType, Device, Tensor};
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use sampling_engine::speculation::Drafter;
use sampling_engine::{BoxError, Sampler, SamplingParams, Sequence, Vocabulary};

const TOKENS: [&str; 18] = [
    "", "a", "b", "c", "ab", "ba", "aab", "1", "12", "\"", "\"a", "a\"", "[", "]", ",", "{", "}",
    ":",
];
const STOP: u32 = 0;
const SCHEMAS: [&str; 4] = [
    "{}",
    r#"{"type": "string", "maxLength": 9}"#,
    r#"{"type": "array", "items": {"enum": ["a", "ab", 1, 12]}, "minItems": 2}"#,
    r#"{"type": "object", "properties": {"a": {"type": "integer"}, "ab": {"$ref": "\u0023"}}}"#,
];

struct Toy;

impl Vocabulary for Toy {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        TOKENS.get(id as usize).map(|token| token.as_bytes())
    }

    fn encode(&self, _: &str) -> std::result::Result<Vec<u32>, BoxError> {
        Err("not needed".into())
    }
}

static SAMPLER: LazyLock<Sampler> =
    LazyLock::new(|| Sampler::builder(TOKENS.len()).vocabulary(Toy).untrusted_limits().build());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = run(&mut Unstructured::new(bytes));
});

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let (sampler, mut params) = (&*SAMPLER, settings(input)?);
    let logits = Tensor::zeros(TOKENS.len(), DType::F32, &Device::Cpu).unwrap();
    let mask = |sequence: &Sequence| {
        let row = sampler.filtered_logits(&logits, [sequence]).unwrap().remove(0).ok()?;
        Some(row.to_vec1::<f32>().unwrap().into_iter().map(f32::is_finite).collect::<Vec<_>>())
    };
    let mut family = vec![sampler.sequence(&params, &[1]).unwrap()];
    if family[0].wait_for_grammar().is_err() {
        return Ok(());
    }
    for stream in 0..input.int_in_range(0..=60)? {
        let at = input.choose_index(family.len())?;
        let sequence = &mut family[at];
        match input.int_in_range(0..=9)? {
            0 => sequence.truncate(input.int_in_range(0..=sequence.output().len())?),
            1 => {
                params.temperature = Some(f32::from(input.int_in_range(1..=3u8)?));
                sequence.set_params(&params).unwrap();
            }
            2 => {
                let mut drafter = Drafter::new(sequence);
                (0..3).for_each(|_| drop(sampler.draft(&logits, [&mut drafter])));
            }
            3 => {
                let fork = sequence.fork(stream);
                family.push(fork);
            }
            4 => {
                *sequence = sampler.restore(&sequence.snapshot().unwrap()).unwrap();
                sequence.wait_for_grammar().unwrap();
            }
            5 | 6 => drop(sequence.push(input.choose_index(TOKENS.len())? as u32)),
            _ => drop(sampler.step(&logits, [sequence])),
        }
        let mut fresh = sampler.sequence(&params, &[1]).unwrap();
        fresh.wait_for_grammar().unwrap();
        let sequence = &family[at];
        sequence.output().iter().for_each(|&token| fresh.push(token).unwrap());
        assert_eq!(mask(sequence), mask(&fresh), "{params:?} after {:?}", sequence.output());
    }
    Ok(())
}

fn settings(input: &mut Unstructured<'_>) -> Result<SamplingParams> {
    let builder = SamplingParams::builder().seed(1).stop_token_ids([STOP]);
    let builder = match input.int_in_range(0..=3)? {
        0 => builder.json_schema(*input.choose(&SCHEMAS)?),
        1 => builder.regex(expression(input, &["a", "b", "[ab]", "[a-c1]"], 4)?),
        _ => {
            let mut rule = || {
                expression(
                    input,
                    &[" \"a\" ", " \"b\" ", " /a+/ ", " /[bc]{1,3}/ ", " x ", " y "],
                    3,
                )
            };
            builder.grammar(format!("start: {}\nx: {}\ny: {}", rule()?, rule()?, rule()?))
        }
    };
    Ok(builder.build().unwrap())
}

/// Regexes and Lark's rules write these alike.
fn expression(input: &mut Unstructured<'_>, atoms: &[&str], depth: u8) -> Result<String> {
    let kind = if depth == 0 { 0 } else { input.int_in_range(0..=4)? };
    if kind == 0 {
        return Ok((*input.choose(atoms)?).to_owned());
    }
    let first = expression(input, atoms, depth - 1)?;
    Ok(match kind {
        1 => format!("({first}){}", input.choose(&["*", "+", "?", "{2,5}"])?),
        2 => format!("({first}|{})", expression(input, atoms, depth - 1)?),
        _ => first + &expression(input, atoms, depth - 1)?,
    })
}
