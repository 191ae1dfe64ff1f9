//! A format that reads calls and masks nothing.

use serde_json::json;

use crate::family::{FAMILIES, HERMES};
use crate::{brew, calls_of, with_tea};

#[test]
fn valid_calls_are_read_as_they_are_with_masks() {
    for family in FAMILIES {
        let text = format!("{}{}", family.thought("Hm."), family.calls(&[brew(), brew()]));
        let [masked, unmasked] = [family.format(), family.format().without_masks()].map(|format| {
            let model = family.model_with(family.tokens(), format);
            model.message(&model.start(with_tea(json!({}))), &text)
        });
        assert_eq!(calls_of(&unmasked), [brew(), brew()], "{}", family.name);
        assert_eq!(masked, unmasked);
    }
}

#[test]
fn an_invalid_call_is_allowed_and_stays_in_the_answer() {
    for family in FAMILIES {
        let model = family.model_with(family.tokens(), family.format().without_masks());
        let start = model.start(with_tea(json!({})));
        for (name, arguments) in [("boil", json!({"leaf": "Assam"})), ("brew", json!({"cups": 2}))]
        {
            let text = family.calls(&[(name.into(), arguments)]);
            let sequence = model.finished(&start, &text).unwrap();
            let message = sequence.message();
            assert_eq!((&*message.answer, message.tool_calls), (&*sequence.text(), vec![]));
        }
    }
}

#[test]
fn a_choice_that_needs_masks_gives_a_warning() {
    let model = HERMES.model_with(HERMES.tokens(), HERMES.format().without_masks());
    for (field, value) in
        [("tool_choice", json!("required")), ("parallel_tool_calls", json!(false))]
    {
        let start = model.start(with_tea(json!({field: value})));
        assert!(start.warnings()[0].to_string().contains(field));
        assert_eq!(model.message(&start, "No tea.").answer, "No tea.");
    }
}
