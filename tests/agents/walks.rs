//! Random walks of each format's masks. Whatever they allow has to give a valid message that has lost nothing.
//!
//! A round of walks starts with a vocabulary of bytes and markers. Its outputs are then cut into random tokens, which
//! join the vocabulary. The outputs are written again in those tokens, and the next round walks with them too.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use sampling_engine::{Message, MessagePart, Sequence};
use serde_json::{Value, json};

use crate::family::{FAMILIES, Family, HARMONY};
use crate::model::{Model, STOP, Tokens};
use crate::{Call, calls_of, function};

const ROUNDS: usize = 3;
const WALKS_IN_A_ROUND: usize = 40;

/// Characters that are in no markup and in no schema, so each one in an output has to be in its message.
const WITNESSES: [char; 4] = ['#', '%', '@', '~'];

fn tools() -> Value {
    let point = json!({
        "type": "object", "required": ["x"], "additionalProperties": false,
        "properties": {"x": {"type": "number", "minimum": -1.5, "exclusiveMaximum": 40}, "next": {"$ref": "#/$defs/point"}},
    });
    let mut strict = function(
        "brew.all",
        json!({
            "type": "object", "required": ["on", "size"], "additionalProperties": false,
            "properties": {"on": {"type": "boolean"}, "size": {"enum": ["small", "1", 1, null]}},
        }),
    );
    strict["function"]["strict"] = json!(true);
    json!([
        function(
            "brew",
            json!({
                "type": "object", "required": ["leaf"],
                "properties": {"leaf": {"type": "string"}, "cups": {"type": "integer", "minimum": 1, "maximum": 12}},
            })
        ),
        strict,
        function(
            "plot",
            json!({
                "type": "object", "additionalProperties": false, "$defs": {"point": point},
                "properties": {
                    "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
                    "label": {"type": ["string", "null"], "minLength": 2, "maxLength": 5},
                    "code": {"type": "string", "pattern": "^[a-c]{2}[0-9]$"},
                    "either": {"anyOf": [{"type": "integer"}, {"type": "array", "items": {"type": "string"}}, {"type": "string"}]},
                    "any": {},
                },
            })
        ),
        function("rest", json!({"type": "object", "additionalProperties": false})),
    ])
}

fn valid_calls() -> Vec<Call> {
    let calls = [
        ("brew", json!({"leaf": "a # \"b\"", "cups": 2, "milk": "no"})),
        ("brew.all", json!({"on": true, "size": "small"})),
        ("plot", json!({"points": [{"x": 1.5, "next": {"x": 0}}], "label": "a@", "code": "ab1"})),
        ("plot", json!({"either": ["%", "é"], "any": {"k": [null, "~"]}})),
        ("rest", json!({})),
    ];
    calls.map(|(name, arguments)| (name.to_owned(), arguments)).into()
}

fn random_request(rng: &mut StdRng) -> Value {
    let named = json!({"type": "function", "function": {"name": "brew"}});
    let allowed =
        json!({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}});
    let choices = [json!("auto"), json!("auto"), json!("required"), json!("none"), named, allowed];
    let mut request = json!({
        "tools": tools(),
        "tool_choice": choices.choose(rng),
        "parallel_tool_calls": rng.random_bool(0.8),
        "seed": rng.random::<u32>(),
        "max_tokens": 1000,
    });
    if rng.random_bool(0.15) {
        request["json_schema"] = answer_schema();
    }
    request
}

fn answer_schema() -> Value {
    json!({"type": ["object", "array", "string"], "properties": {"name": {"type": "string"}}})
}

/// Writes a part of a well-formed output, and then draws at random until the output ends.
fn walk(family: Family, model: &Model, request: &Value, rng: &mut StdRng) -> Sequence {
    let mut script = String::new();
    if rng.random_bool(0.3) {
        script += &family.thought("So ~");
    }
    if rng.random_bool(0.3) {
        script += &family.answer("Tea #").replace("<|return|>", HARMONY.thinking.1);
    }
    let count = rng.random_range(1..=2);
    script += &family.calls(&Vec::from_iter(valid_calls().choose_multiple(rng, count).cloned()));
    let script = model.tokens.ids(&script);

    let mut sequence = model.start(request.clone());
    // The script stops early where the request does not allow it.
    model.draw(&mut sequence, &script[..rng.random_range(0..=script.len())]);
    while sequence.finish_reason().is_none() {
        if let Err(error) = model.step(&mut sequence, random_logits(&model.tokens, rng)) {
            panic!("{error} after {} for {request}", model.tokens.show(sequence.output()));
        }
    }
    sequence
}

/// Favours punctuation and markers, so that a walk meets many edges and ends soon.
fn random_logits(tokens: &Tokens, rng: &mut StdRng) -> Vec<f32> {
    let is_closing_favoured = rng.random_bool(0.3);
    let logit = |(id, piece): (usize, &Vec<u8>)| match piece[..] {
        _ if piece == STOP.as_bytes() => 2.0,
        _ if tokens.is_marker(id as u32) => 2.0,
        [b'"' | b'\'' | b'}' | b']' | b')' | b'>'] if is_closing_favoured => 5.0,
        [b' ' | b'\n' | b'\\' | b',' | b':' | b'=' | b'<' | b'{' | b'['] => 1.5,
        [byte] if WITNESSES.contains(&byte.into()) => 1.5,
        [b'!'..=b'~'] => -0.5,
        [..=0x7f] => -4.0,
        [_] => -7.0,
        _ => 0.0,
    };
    let mut logits = Vec::from_iter(tokens.pieces.iter().enumerate().map(logit));
    // A value that only a long marker can end would otherwise go on to the length limit.
    for (id, piece) in tokens.pieces.iter().enumerate() {
        if is_closing_favoured && piece.starts_with(b"</") {
            logits[id] = 4.0;
        }
    }
    logits
}

/// Cuts the text between the markers of `output` into random tokens, which are added to `tokens`.
fn cut_at_random(output: &[u32], tokens: &mut Tokens, rng: &mut StdRng) -> Vec<u32> {
    let mut ids = Vec::new();
    let known = tokens.clone();
    for run in output.chunk_by(|&left, &right| known.is_marker(left) == known.is_marker(right)) {
        if known.is_marker(run[0]) {
            ids.extend(run);
            continue;
        }
        let bytes = Vec::from_iter(run.iter().flat_map(|&id| known.pieces[id as usize].clone()));
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let most = if rng.random_bool(0.1) { 40 } else { 6 };
            let (word, after) = rest.split_at(rng.random_range(1..=rest.len().min(most)));
            ids.push(tokens.word(word));
            rest = after;
        }
    }
    ids
}

fn assert_fits(schema: &Value, value: &Value, context: &str) {
    let mut schemas = boon::Schemas::new();
    let mut compiler = boon::Compiler::new();
    compiler.add_resource("urn:schema", schema.clone()).unwrap();
    let index = compiler.compile("urn:schema", &mut schemas).unwrap();
    if let Err(error) = schemas.validate(value, index) {
        panic!("{error:#} for {value} in {context}");
    }
}

/// Whether `text` is JSON with a number that no f64 holds, which serde_json cannot read as a value.
fn has_huge_number(text: &str) -> bool {
    serde_json::from_str::<Value>(text)
        .is_err_and(|error| error.to_string().contains("out of range"))
}

fn assert_obeys(request: &Value, message: &Message, is_masked: bool, context: &str) {
    let texts = message.tool_calls.iter().map(|call| &call.arguments).chain([&message.answer]);
    if texts.into_iter().any(|text| has_huge_number(text)) {
        return;
    }
    let choice = &request["tool_choice"];
    assert!(message.tool_calls.iter().all(|call| call.is_whole()), "{message:?} from {context}");
    let calls = calls_of(message);
    for (name, arguments) in &calls {
        let tools = request["tools"].as_array().unwrap();
        let tool = tools.iter().find(|tool| tool["function"]["name"] == *name).unwrap();
        assert_fits(&tool["function"]["parameters"], arguments, context);
        assert!(choice != "none" && (choice.is_string() || name == "brew"), "{context}");
    }
    if !is_masked {
        return;
    }
    let is_named = choice["type"] == "function";
    if is_named || choice == "required" {
        assert!(!calls.is_empty() && message.answer.is_empty(), "{message:?} from {context}");
    }
    if is_named || request["parallel_tool_calls"] == false {
        assert!(calls.len() <= 1, "{context}");
    }
    if calls.is_empty() && request.get("json_schema").is_some() {
        let answer = serde_json::from_str(&message.answer);
        assert_fits(
            &answer_schema(),
            &answer.unwrap_or_else(|_| panic!("{message:?} from {context}")),
            context,
        );
    }
}

/// Returns the parts that a reader gives for the sequence's tokens, one at a time.
fn streamed_parts(model: &Model, request: &Value, output: &[u32]) -> Vec<MessagePart> {
    let mut sequence = model.start(request.clone());
    let mut reader = sequence.reader();
    let mut parts = Vec::new();
    for &token in output {
        sequence.push(token).unwrap();
        parts.extend(sequence.new_parts(&mut reader));
    }
    parts
}

fn assert_nothing_is_lost(family: Family, text: &str, parts: &[MessagePart], context: &str) {
    let mut joined = String::new();
    let mut has_call = false;
    for part in parts {
        match part {
            MessagePart::Thinking(text)
            | MessagePart::Answer(text)
            | MessagePart::Arguments(text) => joined += text,
            _ => has_call = true,
        }
    }
    let witnesses = |text: &str| String::from_iter(text.matches(WITNESSES));
    assert_eq!(witnesses(&joined), witnesses(text), "{context}");

    // Harmony also has markers around its answer, and leaves out the start of one that is cut short.
    if !has_call && family.name != HARMONY.name {
        let essence = |text: &str| {
            let bare = text.replace(family.thinking.0, "").replace(family.thinking.1, "");
            bare.replace(|letter: char| !letter.is_ascii_graphic(), "")
        };
        assert_eq!(essence(&joined), essence(text), "{context}");
    }
}

/// Walks one family, and returns how many outputs had calls, and how many had an answer.
fn check_walks(family: Family, is_masked: bool, rng: &mut StdRng) -> [usize; 2] {
    let format = if is_masked { family.format() } else { family.format().without_masks() };
    let mut tokens = family.tokens();
    tokens.word(b"</parameter>");
    let mut model = family.model_with(tokens, format.clone());
    let mut counts = [0, 0];
    for _ in 0..ROUNDS {
        let mut tokens = family.tokens();
        tokens.word(b"</parameter>");
        let mut outputs = Vec::new();
        for _ in 0..WALKS_IN_A_ROUND {
            let request = random_request(rng);
            let sequence = walk(family, &model, &request, rng);
            if sequence.finish_reason().unwrap().as_str() == "length" {
                continue;
            }
            let mut settings = request.clone();
            settings["tools"].take();
            let context = format!(
                "{} with {settings}: {}",
                family.name,
                model.tokens.show(sequence.output())
            );
            let message = sequence.message();
            assert_obeys(&request, &message, is_masked, &context);

            let parts = streamed_parts(&model, &request, sequence.output());
            assert_nothing_is_lost(family, &sequence.text(), &parts, &context);
            let mut joined = Message::default();
            joined.extend(parts);
            assert_eq!(joined, message, "{context}");

            counts[0] += usize::from(!message.tool_calls.is_empty());
            counts[1] += usize::from(!message.answer.is_empty());
            let spell = |&id: &u32| match model.tokens.is_marker(id) {
                true => vec![id],
                false => {
                    Vec::from_iter(model.tokens.pieces[id as usize].iter().map(|&byte| byte.into()))
                }
            };
            let spelt = Vec::from_iter(sequence.output().iter().flat_map(spell));
            let ids = cut_at_random(&spelt, &mut tokens, rng);
            // No grammar takes invalid UTF-8, so a token cannot run on from arguments into such text.
            if !sequence.text().contains(char::REPLACEMENT_CHARACTER) {
                outputs.push((request, ids, message, context));
            }
        }

        model = family.model_with(tokens, format.clone());
        for (mut request, ids, message, context) in outputs {
            request["max_tokens"] = json!(ids.len() + 1);
            let mut sequence = model.start(request);
            let is_taken = model.draw(&mut sequence, &ids);
            let taken = model.tokens.show(&ids[..ids.len().min(sequence.output().len() + 1)]);
            assert!(
                is_taken && sequence.finish_reason().is_some(),
                "{taken} is refused, from {context}"
            );
            assert_eq!(sequence.message(), message, "{taken} from {context}");
        }
    }
    counts
}

/// `WALK_SEEDS=100` makes a longer search.
fn check_every_family(is_masked: bool) {
    let seeds = std::env::var("WALK_SEEDS").map_or(1, |count| count.parse().unwrap());
    for seed in 0..seeds {
        for family in FAMILIES {
            let counts = check_walks(family, is_masked, &mut StdRng::seed_from_u64(seed));
            let fewest_with_calls = if is_masked { 20 } else { 1 };
            assert!(
                counts[0] >= fewest_with_calls && counts[1] >= 10,
                "{}: {counts:?}",
                family.name
            );
        }
    }
}

#[test]
fn every_output_that_the_masks_allow_is_a_valid_and_whole_message() {
    check_every_family(true);
}

#[test]
fn every_output_without_masks_is_a_valid_and_whole_message() {
    check_every_family(false);
}
