//! The formats in which a trigger in free text has to be followed by something.

use serde_json::{Value, json};

use crate::model::Grammar;
use crate::tag_formats::{integer, sequence, tag, text, token};

fn triggered(trigger: &str, begin: &str) -> Value {
    json!({"type": "triggered_tags", "triggers": [trigger], "tags": [tag(begin, integer(), ";")]})
}

#[test]
fn triggered_tags_obey_their_flags_with_a_text_or_a_token_as_the_trigger() {
    let by_token = |name: &str| json!({"type": "token_triggered_tags", "trigger_tokens": [name], "tags": [tag(token(name), integer(), ";")]});
    for (mut format, begin) in [
        (triggered("<f", "<f>"), "<f>"),
        (triggered("<think>", "<think>"), "<think>"),
        (triggered("<|a|>", "<|a|>f"), "<|a|>f"),
        (triggered("<｜DSML｜f", "<｜DSML｜f>"), "<｜DSML｜f>"),
        (by_token("<|a|>"), "<|a|>"),
        (by_token("<think>"), "<think>"),
    ] {
        for (at_least_one, stop_after_first) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            format["at_least_one"] = at_least_one.into();
            format["stop_after_first"] = stop_after_first.into();
            let grammar = Grammar::of_format(format.clone());
            for (output, is_allowed) in [
                ("a < b", !at_least_one),
                ("@1;", true),
                ("a <@1;", !at_least_one),
                ("@1; a @2; b", !stop_after_first),
                ("@x;", false),
                ("@1", false),
            ] {
                let output = output.replace('@', begin);
                assert_eq!(grammar.takes(&output), is_allowed, "{format}: {output}");
            }
        }
    }
}

#[test]
fn vllms_structures_are_triggered_tags() {
    let structure = |name: &str, kind: &str| json!({"begin": format!("<f={name}>"), "schema": {"type": kind}, "end": "</f>"});
    let structures = [structure("a", "array"), structure("b", "null")];
    Grammar::new(json!({"structural_tag": {"structures": structures, "triggers": ["<f="]}}))
        .allows(&["so <f=a>[1]</f> and <f=b>null</f>"])
        .refuses(&["<f=b>[1]</f>", "<f=c>"]);
}

#[test]
fn a_dispatch_follows_each_trigger_with_its_own_format() {
    for (kind, excludes, [first, second, excluded]) in [
        ("dispatch", "excludes", ["aab:", "n=", "no"]),
        ("token_dispatch", "exclude_tokens", ["<|a|>", "<think>", "</think>"]),
    ] {
        let mut format = json!({"type": kind, "rules": [[first, text("yes")], [second, integer()]], excludes: [excluded]});
        let twice = format!("a{first}yes, {second}12 b");
        Grammar::of_format(format.clone()).allows(&["", "aa", &twice]).refuses(&[
            first,
            &format!("a{first}12"),
            &format!("{second}yes"),
            excluded,
        ]);
        format["loop"] = false.into();
        Grammar::of_format(format).allows(&["aa", &format!("a{first}yes")]).refuses(&[&twice]);
    }
}

#[test]
fn a_dispatch_inside_a_tag_ends_with_the_tag() {
    for is_looping in [true, false] {
        let dispatch =
            json!({"type": "dispatch", "rules": [["n=", integer()]], "loop": is_looping});
        Grammar::of_format(sequence(&[tag("<x>", dispatch, "</x>"), integer()]))
            .allows(&["<x>a </ b</x>1", "<x>a n=2</x>1"])
            .refuses(&["<x>a n=b</x>1", "<x>a</x>b</x>1"]);
    }
}

#[test]
fn a_dispatch_can_be_inside_another() {
    let inner = json!({"type": "dispatch", "rules": [["n=", integer()]]});
    Grammar::of_format(json!({"type": "dispatch", "rules": [["<x", tag(">", inner, "</x>")]]}))
        .allows(&["n=a <x>b n=1 c</x> n=d"])
        .refuses(&["<x>n=a</x>", "<x>a"]);
}

#[test]
fn thinking_can_come_before_triggered_tags() {
    let thinking = tag("<think>", json!({"type": "any_text"}), "</think>");
    let mut calls = triggered("<f", "<f>");
    calls["excludes"] = json!(["<think>", "</think>"]);
    Grammar::of_format(sequence(&[json!({"type": "optional", "content": thinking}), calls]))
        .allows(&["<think>a <f>b</think>c<f>1;", "c<f>1;"])
        .refuses(&["<think>a", "<think>a</think><f>b", "a</think>"]);
}
