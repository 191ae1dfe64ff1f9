//! Escapes, lengths, patterns and formats.

use serde_json::json;

use crate::judge::walked;
use crate::model::Grammar;

#[test]
fn a_string_or_a_free_key_can_hold_every_escape_of_rfc_8259() {
    let string = walked(json!({"type": "string"}));
    let object = walked(json!({"type": "object"}));
    for inside in
        [r#"\"\\\/\b\f\n\r\t"#, r"\u0000\u0041\u00e9\u00E9\uffff", r"\ud83d\uDE00", "é😀\x7f/"]
    {
        string.allows(&[&format!("\"{inside}\"")]);
        object.allows(&[&format!("{{\"{inside}\":1}}")]);
    }
    for inside in [r"\x41", r"\'", r"\u12", r"\ud83d", r"\ude00", r"\ud83d\u0041", "\n", "\0", "\""]
    {
        string.refuses(&[&format!("\"{inside}\"")]);
    }
}

#[test]
fn a_length_counts_characters_however_they_are_written() {
    walked(json!({"type": "string", "minLength": 2, "maxLength": 2}))
        .allows(&[r#""ab""#, r#""\n\\""#, r#""😀é""#, r#""\ud83d\ude00\u00e9""#])
        .refuses(&[r#""\n""#, r#""😀""#, r#""\ud83d\ude00""#, r#""a\tb""#]);
    walked(json!({"type": "string", "maxLength": 0})).allows(&[r#""""#]).refuses(&[r#""a""#]);
    Grammar::of_schema(json!({"type": "string", "maxLength": u64::MAX})).allows(&[r#""abc""#]);
}

#[test]
fn a_pattern_matches_anywhere_unless_it_is_anchored() {
    for (pattern, matching, other) in [
        ("b", "abc", "ac"),
        ("^a", "ab", "ba"),
        ("a$", "ba", "ab"),
        ("^a$|c", "bcb", "ab"),
        ("(^|-)a", "b-ab", "ba"),
        ("^(^a$|^b$)$", "b", "ab"),
        ("^^a$$", "a", "aa"),
        ("^$", "", "a"),
        (r"^\d\w$", "1_", "٣é"),
        (r"^[\w.-]+/\S$", "a.b-c/d", "a b/d"),
        (r"^\p{L}+$", "éЖ", "é1"),
    ] {
        walked(json!({"type": "string", "pattern": pattern}))
            .allows(&[&json!(matching).to_string()])
            .refuses(&[&json!(other).to_string()]);
    }
}

#[test]
fn a_pattern_applies_to_the_characters_and_not_to_their_escapes() {
    walked(json!({"type": "string", "pattern": "^[é😀\"\n/]+$"}))
        .allows(&[r#""\u00e9\ud83d\ude00\"\u0022\n\/""#])
        .refuses(&[r#""\u00e8""#, r#""\ud83d\ude01""#, r#""\\n""#]);
    walked(json!({"type": "string", "pattern": "^[^a]*$"}))
        .allows(&[r#""\u00aa""#])
        .refuses(&[r#""\u0061""#]);
}

#[test]
fn a_listed_string_can_be_written_with_escapes() {
    walked(json!({"enum": ["é/", "a\"b", ""]}))
        .allows(&[r#""é/""#, r#""\u00e9\/""#, r#""a\"b""#, r#""""#])
        .refuses(&[r#""é""#, r#""a""#]);
}

#[test]
fn each_known_format_is_enforced() {
    let cases: [(&str, &[&str], &[&str]); 10] = [
        ("date", &["2024-02-29", "2000-02-29"], &["2023-02-29", "1900-02-29", "2024-04-31"]),
        ("time", &["08:30:06.25+01:00", "23:59:60Z"], &["24:00:00Z", "08:30:06", "08:30:60Z"]),
        ("date-time", &["1999-12-31T23:59:59Z"], &["1999-12-31 23:59:59Z"]),
        ("duration", &["P1Y2M3DT4H5M6S", "P2W"], &["P", "P1S"]),
        ("email", &["a.b+c@d-e.org"], &["a..b@c", "a@"]),
        ("hostname", &["a-b.example"], &["-a", "a..b"]),
        ("ipv4", &["192.0.2.255"], &["192.0.2.256", "192.0.2.01"]),
        ("ipv6", &["::", "2001:db8::1", "::ffff:192.0.2.1"], &[":::", "1::2::3", "1:2:3:4:5:6:7"]),
        ("uri", &["https://a.example:80/b?c=%20#d", "urn:a:b"], &["/a", "a:b c"]),
        ("uuid", &["123e4567-e89b-12d3-a456-426614174000"], &["123e4567e89b12d3a456426614174000"]),
    ];
    for (format, valid, invalid) in cases {
        let grammar = walked(json!({"type": "string", "format": format}));
        for text in valid {
            grammar.allows(&[&json!(text).to_string()]);
        }
        for text in invalid {
            grammar.refuses(&[&json!(text).to_string()]);
        }
    }
}

#[test]
fn an_unknown_format_is_an_annotation() {
    walked(json!({"type": "string", "format": "path"})).allows(&[r#""any text""#]).refuses(&["1"]);
}

#[test]
fn a_string_that_no_text_fits_is_never_offered() {
    for impossible in [
        json!({"pattern": "^(ab)+$", "minLength": 3, "maxLength": 3}),
        json!({"format": "uuid", "maxLength": 10}),
        json!({"format": "date", "pattern": "^a"}),
        json!({"pattern": r"[^\s\S]"}),
    ] {
        let string = json!({"type": "string", "allOf": [impossible]});
        Grammar::of_schema(json!({"type": "object", "properties": {"a": string}}))
            .allows(&["{}"])
            .refuses(&[r#"{"a":"ab"}"#]);
    }
}
