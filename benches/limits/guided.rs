//! A guided step, beside llguidance's own mask and a plain step.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::Tensor;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use runner::files::ModelFiles;
use sampling_engine::{Dialect, Sampler, SamplingParams, TokenizerVocabulary, Vocabulary};
use serde_json::json;

pub const WIDTH: usize = 49_152;
const REQUESTS: u64 = 200;
const JSON_TEXT: &str = r#"{"name": "Ada Lovelace", "born": 1815, "notes": ["wrote about the engine", {"pages": 65.5, "read": true}], "home": null}"#;
const MOST_RATIO: f64 = 1.15;

/// SmolLM2's vocabulary, which has [`WIDTH`] tokens.
pub fn real_vocabulary() -> Result<Arc<TokenizerVocabulary>> {
    let path =
        ModelFiles::open("HuggingFaceTB/SmolLM2-135M-Instruct")?.require("tokenizer.json")?;
    Ok(Arc::new(TokenizerVocabulary::from_file(path)?))
}

/// Rows of logits that SmolLM2 has given.
pub fn real_rows() -> Result<Vec<Tensor>> {
    let real = runner::logits_file::read("tests/data/logits/smollm2.safetensors".as_ref())?;
    Ok((0..real.dim(0)?).map(|row| real.get(row)).collect::<Result<_, _>>()?)
}

/// Each request is timed in three ways in turn, over the same tokens.
pub fn print_table() -> Result<()> {
    let vocabulary = real_vocabulary()?;
    let bytes = |id: u32| {
        vocabulary
            .token_bytes(id)
            .filter(|_| !vocabulary.is_special(id))
            .unwrap_or_default()
            .to_vec()
    };
    let words: Vec<Vec<u8>> = (0..WIDTH as u32).map(bytes).collect();
    let tokens: TokEnv =
        Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(WIDTH as u32, 2), &words)));
    let mut factory = ParserFactory::new_simple(&tokens)?;
    factory.quiet();
    let sampler = Sampler::builder(WIDTH).vocabulary(vocabulary.clone()).build();
    let rows = real_rows()?;
    let schema: serde_json::Value =
        serde_json::from_str(include_str!("../../examples/generate/person.schema.json"))?;
    let first =
        Matcher::new(factory.create_parser(TopLevelGrammar::from_json_schema(schema.clone())));

    println!("\nMean microseconds for a token of JSON, with warm caches, at {WIDTH} tokens.\n");
    println!(
        "| a guided step | llguidance | plain step | guided step | ÷ their sum | target |\n|---|---:|---:|---:|---:|---|"
    );
    // llguidance allows any amount of white space, and so can use one mask for a whole run of it.
    let mut unbounded = schema.clone();
    unbounded["x-guidance"] = json!({"whitespace_pattern": "[ \\t\\n\\r]+"});
    for (settings, schema, remark) in [
        (json!({"temperature": 0}), &schema, ""),
        (json!({"temperature": 0.8}), &schema, ""),
        (json!({"top_k": 40, "top_p": 0.95}), &schema, ""),
        (json!({"temperature": 0.8}), &unbounded, ", with no bound on white space"),
    ] {
        let (mut seconds, mut steps) = ([0.0; 3], 0);
        for seed in 0..REQUESTS {
            let mut body = settings.clone();
            (body["seed"], body["max_tokens"]) = (json!(seed), json!(64));
            let mut plain = sampler
                .sequence(&SamplingParams::from_body(&body, Dialect::Native)?.params, &[1])?;
            body["json_schema"] = schema.clone();
            let mut guided = sampler
                .sequence(&SamplingParams::from_body(&body, Dialect::Native)?.params, &[1])?;
            guided.wait_for_grammar()?;
            let rows = || rows.iter().cycle().skip(seed as usize);

            let started = Instant::now();
            for row in rows().take(64) {
                if sampler.step(row, [&mut guided])?.remove(0)?.finish_reason.is_some() {
                    break;
                }
            }
            let (after_guided, mut matcher) = (Instant::now(), first.deep_clone());
            for &token in guided.output() {
                std::hint::black_box(matcher.compute_mask()?);
                matcher.consume_token(token).context("llguidance refuses the output")?;
            }
            let after_masks = Instant::now();
            for row in rows().take(guided.output().len()) {
                sampler.step(row, [&mut plain])?.remove(0)?;
            }
            let times = [after_masks - after_guided, after_masks.elapsed(), after_guided - started];
            seconds.iter_mut().zip(times).for_each(|(total, time)| *total += time.as_secs_f64());
            steps += guided.output().len();
        }
        let [mask, plain, guided] = seconds.map(|total| 1e6 * total / steps as f64);
        let ratio = guided / (mask + plain);
        let verdict = if ratio <= MOST_RATIO { "met" } else { "MISSED" };
        println!(
            "| {settings}{remark} | {mask:.0} | {plain:.0} | {guided:.0} | {ratio:.2} | {verdict} |"
        );
    }

    // The same tokens go through both, so each has the same masks to make.
    let settings =
        [json!({"json_schema": {"type": "object"}}), json!({"grammar": include_str!("json.gbnf")})];
    let tokens = vocabulary.encode(JSON_TEXT).map_err(anyhow::Error::from_boxed)?;
    let mut seconds = [0.0; 2];
    for _ in 0..REQUESTS {
        for (settings, total) in settings.iter().zip(&mut seconds) {
            let mut sequence = sampler
                .sequence(&SamplingParams::from_body(settings, Dialect::Native)?.params, &[1])?;
            sequence.wait_for_grammar()?;
            let started = Instant::now();
            for &token in &tokens {
                sampler.prepare_masks([&sequence]);
                sequence.push(token)?;
            }
            *total += started.elapsed().as_secs_f64();
        }
    }
    let [schema, gbnf] =
        seconds.map(|total| 1e6 * total / (REQUESTS as usize * tokens.len()) as f64);
    let verdict = if gbnf <= 3.0 * schema { "met" } else { "MISSED" };
    println!(
        "\nA mask for any JSON object takes {schema:.0} µs as a schema and {gbnf:.0} µs in GBNF. At most 3×: {verdict}"
    );
    Ok(())
}
