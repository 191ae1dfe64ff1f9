//! Tool calls and thinking, from the request to the message.

use sampling_engine::speculation::Draft;
use sampling_engine::{BoxError, MessagePart, Sampler, Sequence, ToolFormat, Vocabulary};
use serde_json::{Value, json};

use crate::speculation::verify;
use crate::{params, toy};

const WIDTH: usize = 129;

/// A token for each ASCII character, and a stop token.
struct Bytes([u8; 128]);

impl Vocabulary for Bytes {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        self.0.get(id as usize..=id as usize)
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        Ok(text.bytes().map(u32::from).collect())
    }
}

fn sampler(format: ToolFormat) -> Sampler {
    Sampler::builder(WIDTH)
        .vocabulary(Bytes(std::array::from_fn(|id| id as u8)))
        .tool_format(format)
        .build()
}

fn request(mut settings: Value) -> sampling_engine::SamplingParams {
    let schema = json!({"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": false});
    let tool =
        |name: &str| json!({"type": "function", "function": {"name": name, "parameters": schema}});
    settings["tools"] = json!([tool("lamp"), tool("fan")]);
    (settings["seed"], settings["stop_token_ids"], settings["max_tokens"]) =
        (json!(1), json!([128]), json!(2000));
    params(&settings.to_string())
}

fn written(sampler: &Sampler, settings: Value, text: &str) -> Option<Sequence> {
    let mut sequence = sampler.sequence(&request(settings), &[1]).unwrap();
    sequence.wait_for_grammar().unwrap();
    text.bytes()
        .all(|byte| {
            sequence
                .push(byte.into())
                .inspect_err(|error| println!("after {:?}: {error}", sequence.text()))
                .is_ok()
        })
        .then_some(sequence)
}

#[test]
fn a_required_call_is_valid_in_every_format_however_it_is_reached() {
    for format in
        [ToolFormat::HERMES, ToolFormat::LLAMA_3, ToolFormat::MISTRAL, ToolFormat::MISTRAL_ARGS]
    {
        let sampler = sampler(format);
        let mut settings = json!({"tool_choice": "required", "parallel_tool_calls": false});
        let first = sampler.sequence(&request(settings.clone()), &[1]).unwrap();
        let mut plain = first.clone();
        let (samples, mut reader) = (toy::finish(&sampler, &mut plain), first.reader());
        let calls = plain.message().tool_calls;
        assert!(
            calls.len() == 1 && ["lamp", "fan"].contains(&calls[0].name.as_str()),
            "{}",
            plain.text()
        );
        assert!(serde_json::from_str::<Value>(&calls[0].arguments).unwrap()["on"].is_boolean());
        let parts = samples.iter().flat_map(|sample| reader.read(&sample.text));
        let streamed = parts.filter_map(|part| {
            if let MessagePart::Arguments(text) = part { Some(text) } else { None }
        });
        assert_eq!(streamed.collect::<String>(), calls[0].arguments);

        let mut cut = plain.clone();
        cut.truncate(9);
        let mut restored = sampler.restore(&cut.snapshot().unwrap()).unwrap();
        let draft = Draft::new(plain.output()[9..14].to_vec());
        assert_eq!(
            verify(&sampler, &mut restored, draft, |history| toy::logits(history, WIDTH))
                .unwrap()
                .accepted,
            5
        );
        for mut sequence in [cut, restored] {
            toy::finish(&sampler, &mut sequence);
            assert_eq!(sequence.message(), plain.message());
        }

        settings["n"] = json!(3);
        let mut group = sampler.group(&request(settings), &[1]).unwrap();
        toy::run_group(&sampler, &mut group, |history| toy::logits(history, WIDTH));
        assert!(
            group.completions().iter().all(|completion| completion
                .sequence()
                .message()
                .tool_calls
                .len()
                == 1)
        );
    }
}

#[test]
fn the_choice_decides_what_may_be_written() {
    let sampler = sampler(ToolFormat::HERMES);
    let call = |name: &str| {
        format!(
            "<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{\"on\":true}}}}\n</tool_call>"
        )
    };
    let message = written(&sampler, json!({}), &format!("Yes.{}\n{}", call("fan"), call("lamp")))
        .unwrap()
        .message();
    assert_eq!((message.answer.as_str(), message.tool_calls.len()), ("Yes.", 2));
    assert!(written(&sampler, json!({}), &call("oven")).is_none());
    assert!(written(&sampler, json!({"tool_choice": "required"}), "Yes.").is_none());
    let named = json!({"tool_choice": {"type": "function", "function": {"name": "fan"}}});
    assert!(
        written(&sampler, named.clone(), &call("fan")).is_some()
            && written(&sampler, named, &call("lamp")).is_none()
    );
    let formatless =
        Sampler::new(WIDTH).sequence(&request(json!({"tool_choice": "required"})), &[1]).unwrap();
    assert!(formatless.warnings().iter().any(|warning| warning.to_string().contains("tool")));
}

#[test]
fn thinking_is_told_from_the_answer_and_no_stop_string_ends_it() {
    let settings = json!({"reasoning_start": "<t>", "reasoning_end": "</t>", "stop": ["."], "tool_choice": "none"});
    let sampler = sampler(ToolFormat::HERMES);
    let sequence = written(&sampler, settings.clone(), "<t>Hm. So.</t>Yes.").unwrap();
    let message = sequence.message();
    assert_eq!(
        (message.thinking.as_str(), message.answer.as_str(), sequence.thinking_tokens()),
        ("Hm. So.", "Yes", 14)
    );
    let direct = written(&sampler, settings, "No.").unwrap();
    assert!(
        direct.finish_reason().is_some()
            && direct.message().answer == "No"
            && direct.thinking_tokens() == 0
    );
}
