//! Any `tools` are refused, or give masks under which every finished call is whole.
//!
//! The first byte chooses a built-in format, and the second the request's other settings. If the
//! rest starts with `[`, it is the text of the tools. Tools are generated from any other.

#![no_main]

mod schemas;
mod speller;

use std::sync::LazyLock;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use sampling_engine::{Sampler, SamplingParams, ToolCall, ToolChoice, ToolFormat};
use serde_json::{Value, json};
use speller::{STOP, Speller, unless_refused};

const NAMES: [&str; 3] = ["f", "f.g", "é h"];
const SPECIAL: &[&str] = &["<tool_call>", "</tool_call>", "<|\"|>", "[TOOL_CALLS]", "<|message|>"];
/// Long tokens let a short walk get through a format's fixed texts.
#[rustfmt::skip]
const WORDS: &[&str] = &[
    "{\"name\":\"", "\",\"arguments\":", "\",\"parameters\":", "<function=", "<parameter=",
    "</parameter>", "</function>", "<arg_key>", "</arg_key><arg_value>", "</arg_value>", "[ARGS]",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>", "```json",
    "<｜tool▁call▁end｜>", "<|tool_calls_section_begin|><|tool_call_begin|>functions.",
    "<|tool_call_argument_begin|>", "<|tool_call>call:", "<tool_call|>", "<|channel|>commentary",
    "to=functions.",
];

static SAMPLERS: LazyLock<Vec<Sampler>> = LazyLock::new(|| {
    let speller = Speller::new(SPECIAL, &Vec::from_iter(WORDS.iter().map(|it| it.as_bytes())));
    let sampler = |name: &&str| {
        let builder = Sampler::builder(speller.pieces.len()).vocabulary(speller.clone());
        builder.tool_format(name.parse().unwrap()).untrusted_limits().grammar_cache(1).build()
    };
    ToolFormat::NAMES.iter().map(sampler).collect()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if !speller::mentions_panic(bytes) {
        run(bytes);
    }
});

fn run(bytes: &[u8]) -> Option<()> {
    let (&[format, switches], rest) = bytes.split_first_chunk()?;
    let sampler = &SAMPLERS[usize::from(format) % SAMPLERS.len()];
    let tools = match rest {
        [b'[', ..] => String::from_utf8_lossy(rest).into_owned(),
        _ => generated_tools(&mut Unstructured::new(rest)).ok()?.to_string(),
    };
    let builder = SamplingParams::builder()
        .seed(u64::from(crc32fast::hash(bytes)))
        .stop_token_ids([STOP])
        .tools(&*tools)
        .tool_choice(choice(switches % 8))
        .parallel_tool_calls(switches & 8 == 0)
        .closed_objects(switches & 16 != 0);
    let params = unless_refused(builder.build())?;
    let mut sequence = unless_refused(sampler.sequence(&params, &[STOP]))?;
    unless_refused(sequence.wait_for_grammar())?;
    speller::walk(sampler, &mut sequence, 40);

    let message = sequence.message();
    if sequence.output().last() == Some(&STOP) {
        let are_whole = message.tool_calls.iter().all(ToolCall::is_whole);
        assert!(are_whole, "{message:?} from {:?} with {tools}", sequence.text());
    }
    Some(())
}

fn choice(number: u8) -> ToolChoice {
    let names = vec![NAMES[0].into()];
    match number {
        0 => ToolChoice::Auto,
        1 => ToolChoice::None,
        2 => ToolChoice::Function(NAMES[0].into()),
        3 | 4 => ToolChoice::Allowed { names, is_required: number == 3 },
        _ => ToolChoice::Required,
    }
}

fn generated_tools(input: &mut Unstructured<'_>) -> Result<Value> {
    let mut tools = Vec::new();
    for name in &NAMES[..input.int_in_range(1..=NAMES.len())?] {
        let is_strict: bool = input.arbitrary()?;
        let parameters = if input.arbitrary()? {
            schemas::schema(input, 4)?
        } else {
            json!({"properties": {"a": schemas::schema(input, 3)?}, "required": ["a"]})
        };
        tools.push(json!({"name": name, "strict": is_strict, "parameters": parameters}));
    }
    Ok(tools.into())
}
