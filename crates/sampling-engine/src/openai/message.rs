//! A chat completion's `message`, whole or as the `delta`s of a stream.

use serde_json::{Map, Value, json};

use crate::{FinishReason, Message, MessagePart, MessageReader, Sequence, ToolCall};

/// Returns a chat completion's `finish_reason`: `"stop"`, `"length"` or `"tool_calls"`. It is the last of those only if
/// the message has calls, every one of them is whole, and `tool_choice` did not name the function.
pub fn finish_reason(reason: &FinishReason, message: &Message) -> &'static str {
    let calls = &message.tool_calls;
    let has_calls =
        !calls.is_empty() && calls.iter().all(ToolCall::is_whole) && !message.is_call_named;
    if has_calls && !reason.is_length() { "tool_calls" } else { reason.as_str() }
}

/// Writes a whole message. A call that has no id of the model's gets one that starts with `call_prefix`.
pub(super) fn whole(message: Message, call_prefix: &str) -> Value {
    let has_content = message.tool_calls.is_empty() || !message.answer.is_empty();
    let mut json = json!({"role": "assistant", "content": has_content.then_some(message.answer)});
    if !message.thinking.is_empty() {
        json["reasoning"] = message.thinking.into();
    }
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.into_iter().enumerate();
        json["tool_calls"] =
            calls.map(|(index, call)| write_call(call, index, call_prefix)).collect();
    }
    json
}

/// Writes the call with this `index` among those of its message.
fn write_call(call: ToolCall, index: usize, call_prefix: &str) -> Value {
    // A chat template expects the model's own id back in the next turn.
    let id = call.id.unwrap_or_else(|| format!("{call_prefix}_{index}"));
    json!({"id": id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
}

/// Turns one sequence's message into deltas that add up to the [`whole`] of it, less its role.
#[derive(Clone, Debug)]
pub(super) struct MessageStream {
    reader: MessageReader,
    call_prefix: String,
    /// Whether a call's id can follow its arguments.
    has_late_ids: bool,
    /// Whether a delta has had some of the answer.
    has_content: bool,
    /// How many calls have been sent, at least in part.
    sent_calls: usize,
    /// The latest call, while its id may still come. A client needs the id in a call's first delta, so none of it is sent
    /// until then.
    held_call: Option<ToolCall>,
}

/// What one delta adds to a message.
#[derive(Default)]
struct Delta {
    reasoning: String,
    content: String,
    tool_calls: Vec<Value>,
}

impl MessageStream {
    pub(super) fn new(sequence: &Sequence, call_prefix: String) -> Self {
        let format = sequence.request().setup.tool_format.as_ref();
        Self {
            reader: sequence.reader(),
            call_prefix,
            has_late_ids: format.is_some_and(|format| format.has_ids_after_arguments()),
            has_content: false,
            sent_calls: 0,
            held_call: None,
        }
    }

    /// The delta with all that has become certain since the last one. It is empty if nothing has.
    pub(super) fn next_delta(&mut self, sequence: &Sequence) -> Map<String, Value> {
        let mut delta = Delta::default();
        for part in sequence.new_parts(&mut self.reader) {
            self.add(part, &mut delta);
        }
        self.has_content |= !delta.content.is_empty();
        let has_ended = sequence.finish_reason().is_some();
        if has_ended {
            self.release_call(&mut delta);
        }
        // A message with no calls has a content even if that is empty.
        let is_empty_message = has_ended && !self.has_content && self.sent_calls == 0;

        let mut json = Map::new();
        if !delta.reasoning.is_empty() {
            json.insert("reasoning".into(), delta.reasoning.into());
        }
        if !delta.content.is_empty() || is_empty_message {
            json.insert("content".into(), delta.content.into());
        }
        if !delta.tool_calls.is_empty() {
            json.insert("tool_calls".into(), delta.tool_calls.into());
        }
        json
    }

    fn add(&mut self, part: MessagePart, delta: &mut Delta) {
        match (part, &mut self.held_call) {
            (MessagePart::Thinking(text), _) => delta.reasoning += &text,
            (MessagePart::Answer(text), _) => delta.content += &text,
            (MessagePart::Call(name), _) => {
                self.release_call(delta);
                self.held_call = Some(ToolCall { name, ..ToolCall::default() });
            }
            (MessagePart::CallId(id), Some(call)) => {
                call.id = Some(id);
                self.release_call(delta);
            }
            (MessagePart::Arguments(text), Some(call)) => {
                call.arguments += &text;
                if !self.has_late_ids {
                    self.release_call(delta);
                }
            }
            (MessagePart::Arguments(text), None) => self.add_arguments(&text, delta),
            // A call is held for as long as its id can come.
            (MessagePart::CallId(_), None) => {}
        }
    }

    /// Puts the held call, if there is one, in `delta`.
    fn release_call(&mut self, delta: &mut Delta) {
        let Some(call) = self.held_call.take() else { return };
        let mut entry = write_call(call, self.sent_calls, &self.call_prefix);
        entry["index"] = self.sent_calls.into();
        delta.tool_calls.push(entry);
        self.sent_calls += 1;
    }

    /// Adds `text` to the arguments of the call that was sent last. A delta has only one entry for each call.
    fn add_arguments(&self, text: &str, delta: &mut Delta) {
        let last_entry = delta.tool_calls.last_mut();
        if let Some(Value::String(arguments)) =
            last_entry.and_then(|entry| entry.pointer_mut("/function/arguments"))
        {
            *arguments += text;
        } else if let Some(index) = self.sent_calls.checked_sub(1) {
            delta.tool_calls.push(json!({"index": index, "function": {"arguments": text}}));
        }
    }
}
