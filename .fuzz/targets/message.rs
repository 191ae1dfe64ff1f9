//! Whatever the format and however an output is cut into tokens, its parts join to its message.
//!
//! An input is three bytes of [`Switches`], a byte for the length at which the output is cut short,
//! and then texts with `~` between them. The first text is the output, in which `^` ends a token.
//! The others are the [`Texts`] of the sampler.

#![no_main]

mod speller;

use sampling_engine::{
    ArgumentSyntax, Message, Sampler, SamplerBuilder, SamplingParams, Sequence, ToolChoice,
    ToolFormat,
};
use speller::{STOP, Speller, unless_refused};

const TOOLS: &str = r#"[
    {"name": "f", "parameters": {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}},
    {"name": "fg", "parameters": {"additionalProperties": false}}
]"#;

/// A longer output only makes each run slower.
const MOST_TOKENS: usize = 200;

struct Switches {
    /// This chooses a built-in format, or one of the ways to declare one.
    format: u8,
    /// The bits of this byte change the format and the sampler.
    sampler: u8,
    /// The bits of this byte change the request.
    request: u8,
}

struct Texts<'a> {
    call: &'a str,
    /// The template of tagged arguments, or the text after the name for `ToolFormat::new`.
    second: &'a str,
    /// Another template of a call, or the text after the arguments for `ToolFormat::new`.
    third: &'a str,
    opening: &'a str,
    closing: &'a str,
    separator: &'a str,
    thinking_start: &'a str,
    thinking_end: &'a str,
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if !speller::mentions_panic(bytes) {
        run(bytes);
    }
});

fn run(bytes: &[u8]) -> Option<()> {
    let (&[format, sampler, request, cut], rest) = bytes.split_first_chunk()?;
    let switches = Switches { format, sampler, request };
    let output = rest.split(|&byte| byte == b'~').next()?;
    let declared = String::from_utf8_lossy(&rest[output.len()..]);
    let mut declared = declared.split('~').skip(1);
    let [call, second, third, opening, closing, separator, thinking_start, thinking_end] =
        std::array::from_fn(|_| declared.next().unwrap_or_default());
    let texts =
        Texts { call, second, third, opening, closing, separator, thinking_start, thinking_end };

    let words = Vec::from_iter(output.split(|&byte| byte == b'^').take(MOST_TOKENS));
    let is_marker = |word: &&str| word.len() > 2 && word.starts_with(['<', '[']);
    let mut special = Vec::new();
    if is_set(switches.sampler, 0) {
        special.extend(words.iter().filter_map(|word| str::from_utf8(word).ok()).filter(is_marker));
    }
    let mut ordinary = words.clone();
    ordinary.retain(|word| word.len() > 1 && !special.iter().any(|it| it.as_bytes() == *word));
    let speller = Speller::new(&special, &ordinary);
    let tokens = Vec::from_iter(words.iter().flat_map(|word| speller.ids(word)));
    let prompt = speller.ids(if is_set(request, 7) { thinking_start.as_bytes() } else { b"?" });

    let builder = Sampler::builder(speller.pieces.len()).vocabulary(speller).untrusted_limits();
    let sampler = with_format(builder, &switches, &texts).build();
    let params = settings(&switches, &texts)?;
    let start = unless_refused(sampler.sequence(&params, &prompt))?;
    unless_refused(start.wait_for_grammar())?;

    let mut sequence = start.clone();
    let streamed = stream(&mut sequence, &tokens);
    assert_joins(&sequence, streamed);
    check_truncation(&start, &sequence, cut.into());
    read_texts(&start, &words);
    check_raised_limit(&sampler, &sequence, params, usize::from(cut).max(1))
}

fn is_set(switches: u8, bit: u8) -> bool {
    switches >> bit & 1 == 1
}

fn with_format(builder: SamplerBuilder, switches: &Switches, texts: &Texts<'_>) -> SamplerBuilder {
    let is_on = |bit: u8| is_set(switches.sampler, bit);
    let template = || ToolFormat::from_template(texts.call);
    let number = usize::from(switches.format) % (ToolFormat::NAMES.len() + 7);
    let mut format = match number.checked_sub(ToolFormat::NAMES.len()) {
        None => ToolFormat::NAMES[number].parse().unwrap(),
        Some(0) => template(),
        Some(1) => template().or_template(texts.third),
        Some(2) => template().with_arguments(ArgumentSyntax::tagged(texts.second)),
        Some(3) => template().with_arguments(ArgumentSyntax::PYTHON),
        Some(4) => template().with_arguments(ArgumentSyntax::GEMMA),
        Some(5) => ToolFormat::new(texts.call, texts.second, texts.third),
        Some(_) => return builder.chat_template(texts.call),
    };
    if is_on(1) {
        format = format.without_masks();
    }
    if is_on(2) {
        format = format.enclosed_by(texts.opening, texts.closing).separated_by(texts.separator);
    }
    if is_on(3) {
        format = format.only_at_start();
    }
    if is_on(4) {
        format = format.with_answer_between(&[texts.second], &[texts.third]);
    }
    if is_on(5) {
        format = format.with_thinking(texts.thinking_start, texts.thinking_end);
    }
    let builder = builder.tool_format(format);
    if is_on(6) {
        builder.thinking_markers(texts.thinking_start, texts.thinking_end)
    } else {
        builder
    }
}

fn settings(switches: &Switches, texts: &Texts<'_>) -> Option<SamplingParams> {
    let is_on = |bit: u8| is_set(switches.request, bit);
    let mut builder = SamplingParams::builder().seed(1).stop_token_ids([STOP]);
    let choice = match switches.request % 4 {
        0 | 1 => ToolChoice::Auto,
        2 => ToolChoice::Required,
        _ => ToolChoice::None,
    };
    if switches.request % 4 != 1 {
        builder = builder.tools(TOOLS).tool_choice(choice).parallel_tool_calls(!is_on(2));
    }
    if is_on(3) {
        builder = builder.reasoning_end(texts.thinking_end);
    }
    if is_on(4) {
        builder = builder.stop([texts.separator]);
    }
    unless_refused(builder.skip_special_tokens(is_on(5)).build())
}

/// Pushes the tokens that the sequence takes, and then the stop token. Returns the parts that a
/// reader gave on the way.
fn stream(sequence: &mut Sequence, tokens: &[u32]) -> Message {
    let mut reader = sequence.reader();
    let mut streamed = Message::default();
    for &token in tokens.iter().chain(&[STOP]) {
        if sequence.finish_reason().is_none() {
            unless_refused(sequence.push(token));
        }
        streamed.extend(sequence.new_parts(&mut reader));
    }
    streamed
}

/// A running sequence's message can have the start of a token that a reader has yet to be given,
/// so only a finished one is compared.
fn assert_joins(sequence: &Sequence, streamed: Message) {
    let message = sequence.message();
    if sequence.finish_reason().is_some() {
        assert_eq!(streamed, message, "from {:?}", sequence.text());
    }
}

/// A truncated sequence has the message of one that never went further, and can go on as before.
fn check_truncation(start: &Sequence, whole: &Sequence, len: usize) {
    let Some((kept, dropped)) = whole.output().split_at_checked(len) else { return };
    let mut truncated = whole.clone();
    truncated.truncate(len);
    let mut shorter = start.clone();
    for &token in kept {
        shorter.push(token).unwrap();
    }
    assert_eq!(truncated.message(), shorter.message());
    let streamed = stream(&mut truncated, dropped);
    assert_joins(&truncated, streamed);
    assert_eq!(truncated.message(), whole.message());
}

/// A reader of text can be given anything, including what the masks would not have allowed.
fn read_texts(start: &Sequence, words: &[&[u8]]) {
    let mut reader = start.reader();
    for word in words {
        reader.read(&String::from_utf8_lossy(word));
    }
    reader.finish();
}

/// Writes `whole` again under a length limit, which is raised once it has ended the sequence. The
/// output then goes on under the masks.
fn check_raised_limit(
    sampler: &Sampler,
    whole: &Sequence,
    mut params: SamplingParams,
    limit: usize,
) -> Option<()> {
    let (before, after) = whole.output().split_at_checked(limit)?;
    params.max_tokens = Some(limit);
    let mut sequence = unless_refused(sampler.sequence(&params, whole.prompt()))?;
    unless_refused(sequence.wait_for_grammar())?;
    let streamed = stream(&mut sequence, before);
    assert_joins(&sequence, streamed);

    // What this reader gives out at the limit cannot be taken back, so its parts need not join.
    let mut early_reader = sequence.reader();
    sequence.new_parts(&mut early_reader);
    params.max_tokens = Some(whole.output().len() + 4);
    unless_refused(sequence.set_params(&params))?;
    for &token in after.iter().filter(|&&token| token != STOP) {
        unless_refused(sequence.push(token))?;
        sequence.new_parts(&mut early_reader);
    }
    speller::walk(sampler, &mut sequence, 5);
    sequence.new_parts(&mut early_reader);
    let streamed = stream(&mut sequence, &[]);
    assert_joins(&sequence, streamed);
    Some(())
}
