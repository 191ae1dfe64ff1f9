//! What a list of tools costs to compile, and what a step under it costs beside one under a single schema.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Error, Result};
use candle_core::Tensor;
use sampling_engine::{
    Dialect, Sampler, SamplingParams, TokenizerVocabulary, ToolFormat, Vocabulary,
};
use serde_json::{Value, json};

use crate::guided::{WIDTH, real_rows, real_vocabulary};
use crate::workload::word;

const TOOLS: usize = 128;
const REPEATS: usize = 21;
const MOST_COMPILE_MS: f64 = 50.0;
const MOST_GROWTH: f64 = 15.0;
const MOST_STEP_RATIO: f64 = 2.0;

/// The arguments of the last tool, as JSON.
const ARGUMENTS: &str = r#"{"query": "tide tables for the west coast in March", "limit": 25, "order": "newest", "tags": ["sea", "travel"], "exact": false}"#;

/// A format for each syntax of arguments, with the same call in it.
fn calls() -> [(&'static str, String); 4] {
    [
        ("hermes", format!("<tool_call>\n{{\"name\": \"search\", \"arguments\": {ARGUMENTS}}}\n</tool_call>")),
        (
            "qwen-xml",
            "<tool_call>\n<function=search>\n<parameter=query>\ntide tables for the west coast in March\n</parameter>\n\
             <parameter=limit>\n25\n</parameter>\n<parameter=order>\nnewest\n</parameter>\n\
             <parameter=tags>\n[\"sea\", \"travel\"]\n</parameter>\n<parameter=exact>\nfalse\n</parameter>\n</function>\n</tool_call>"
                .into(),
        ),
        (
            "pythonic",
            "[search(query='tide tables for the west coast in March', limit=25, order='newest', tags=['sea', 'travel'], exact=False)]".into(),
        ),
        (
            "gemma-4",
            r#"<|tool_call>call:search{query:<|"|>tide tables for the west coast in March<|"|>,limit:25,order:<|"|>newest<|"|>,tags:[<|"|>sea<|"|>,<|"|>travel<|"|>],exact:false}<tool_call|>"#.into(),
        ),
    ]
}

/// A schema of five arguments with these names. `option` is one of the values of the third.
fn schema(keys: [String; 5], option: &str) -> Value {
    let [text, number, choice, list, flag] = keys;
    json!({
        "type": "object",
        "properties": {
            &text: {"type": "string", "description": "What to look for, in a few words."},
            &number: {"type": "integer", "minimum": 1, "maximum": 100},
            &choice: {"type": "string", "enum": ["newest", "oldest", option]},
            &list: {"type": "array", "items": {"type": "string"}},
            &flag: {"type": "boolean"},
        },
        "required": [text],
    })
}

fn schema_of_search() -> Value {
    schema(["query", "limit", "order", "tags", "exact"].map(String::from), "best")
}

/// A request with `count` tools, the last of which is `search`. No two have an argument's name in common.
fn request_with_tools(count: usize) -> Result<SamplingParams> {
    let function = |name: String, parameters: Value| json!({"type": "function", "function": {"name": name, "parameters": parameters}});
    let other = |number: usize| {
        let keys = std::array::from_fn(|place| word(5 * number + place, 7));
        function(word(number, 12), schema(keys, &word(number, 5)))
    };
    let tools = (1..count).map(other).chain([function("search".into(), schema_of_search())]);
    request(json!({"tools": Value::from_iter(tools)}))
}

fn request(mut body: Value) -> Result<SamplingParams> {
    (body["temperature"], body["stop_token_ids"]) = (json!(0.8), json!([2]));
    Ok(SamplingParams::from_body(&body, Dialect::Native)?.params)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Returns the milliseconds from a parsed request to a sequence that is ready to step.
fn time_compiling(sampler: &Sampler, params: &SamplingParams) -> Result<f64> {
    let started = Instant::now();
    let sequence = sampler.sequence(params, &[1])?;
    sequence.wait_for_grammar()?;
    Ok(1e3 * started.elapsed().as_secs_f64())
}

/// Returns the mean microseconds of a step while a sequence writes `tokens`.
fn time_steps(
    sampler: &Sampler,
    params: &SamplingParams,
    tokens: &[u32],
    rows: &[Tensor],
) -> Result<f64> {
    let mut sequence = sampler.sequence(params, &[1])?;
    sequence.wait_for_grammar()?;
    let started = Instant::now();
    for (&token, row) in tokens.iter().zip(rows.iter().cycle()) {
        std::hint::black_box(sampler.sample(row, [&sequence])?.remove(0)?);
        sequence.push(token)?;
    }
    Ok(1e6 * started.elapsed().as_secs_f64() / tokens.len() as f64)
}

/// Makes a sampler that caches this many grammars, and has already indexed its vocabulary.
fn sampler(vocabulary: &Arc<TokenizerVocabulary>, format: &str, cache: usize) -> Result<Sampler> {
    let sampler = Sampler::builder(WIDTH)
        .vocabulary(vocabulary.clone())
        .tool_format(format.parse::<ToolFormat>()?)
        .grammar_cache(cache)
        .build();
    time_compiling(&sampler, &request_with_tools(1)?)?;
    Ok(sampler)
}

pub fn print_table() -> Result<()> {
    let vocabulary = real_vocabulary()?;
    let rows = real_rows()?;
    let encode = |text: &str| vocabulary.encode(text).map_err(Error::from_boxed);
    let (some, many) = (request_with_tools(TOOLS)?, request_with_tools(10 * TOOLS)?);
    let single = request(json!({"json_schema": schema_of_search()}))?;
    let arguments = encode(ARGUMENTS)?;

    println!(
        "\n{TOOLS} tools of five arguments, at {WIDTH} tokens. Each figure is the median of {REPEATS} requests. A step is the mean over a call, \
         divided by the mean under that tool's schema alone. A cold one has a grammar that no request has used.\n"
    );
    println!(
        "| tools | compiling, ms | ten times the tools | cold step, µs | ÷ a schema | warm step, µs | ÷ a schema | targets |\n\
         |---|---:|---:|---:|---:|---:|---:|---|"
    );
    for (format, call) in calls() {
        let call = encode(&call)?;
        let (cold, warm) = (sampler(&vocabulary, format, 0)?, sampler(&vocabulary, format, 4)?);
        let mut times: [Vec<f64>; 6] = Default::default();
        for _ in 0..REPEATS {
            let round = [
                time_compiling(&cold, &some)?,
                time_compiling(&cold, &many)?,
                time_steps(&cold, &some, &call, &rows)?,
                time_steps(&cold, &single, &arguments, &rows)?,
                time_steps(&warm, &some, &call, &rows)?,
                time_steps(&warm, &single, &arguments, &rows)?,
            ];
            for (all, time) in times.iter_mut().zip(round) {
                all.push(time);
            }
        }
        let [compiling, compiling_many, cold_step, cold_single, warm_step, warm_single] =
            times.map(median);
        let growth = compiling_many / compiling;
        let (cold_ratio, warm_ratio) = (cold_step / cold_single, warm_step / warm_single);
        let are_met = compiling < MOST_COMPILE_MS
            && growth <= MOST_GROWTH
            && cold_ratio.max(warm_ratio) <= MOST_STEP_RATIO;
        println!(
            "| `{format}` | {compiling:.1} | {growth:.1}× | {cold_step:.0} | {cold_ratio:.2} | {warm_step:.0} | {warm_ratio:.2} | {} |",
            if are_met { "met" } else { "MISSED" }
        );
    }
    Ok(())
}
