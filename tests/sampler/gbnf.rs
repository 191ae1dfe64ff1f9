//! Random GBNF grammars, beside a plain recogniser.

use std::collections::BTreeSet;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;

use crate::guided::{END, builder, ids, start};

const LONGEST: usize = 4;
const NAMES: [&str; 3] = ["root", "x", "y-z"];

type Language = BTreeSet<String>;

enum Part {
    Text(&'static str),
    Either,
    Rule(usize),
    Pair(Box<[Part; 2]>),
    Choice(Box<[Part; 2]>),
    Repeat(Box<Part>, &'static str, usize, usize),
}

impl Part {
    fn random(rng: &mut StdRng, depth: usize) -> Self {
        let pair = |rng: &mut StdRng| Box::new([(); 2].map(|()| Self::random(rng, depth - 1)));
        match rng.random_range(if depth == 0 { 0..4 } else { 1..9 }) {
            0 | 1 => Self::Text(["a", "b", "ab", "ba", ""][rng.random_range(0..5)]),
            2 => Self::Either,
            3 => Self::Rule(rng.random_range(0..NAMES.len())),
            4 | 5 => Self::Pair(pair(rng)),
            6 => Self::Choice(pair(rng)),
            _ => {
                let (mark, least, most) =
                    [("*", 0, LONGEST), ("+", 1, LONGEST), ("?", 0, 1), ("{2,3}", 2, 3)]
                        [rng.random_range(0..4)];
                Self::Repeat(Self::random(rng, depth - 1).into(), mark, least, most)
            }
        }
    }

    fn written(&self) -> String {
        match self {
            Self::Text(text) => format!("{text:?}"),
            Self::Either => "[a-b]".into(),
            Self::Rule(rule) => NAMES[*rule].into(),
            Self::Pair(pair) => format!("{} {}", pair[0].written(), pair[1].written()),
            Self::Choice(pair) => format!("({} | {})", pair[0].written(), pair[1].written()),
            Self::Repeat(part, mark, ..) => format!("({}){mark}", part.written()),
        }
    }

    /// Its texts of up to `LONGEST` letters, given those of the rules.
    fn language(&self, rules: &[Language]) -> Language {
        let joined = |first: &Language, second: &Language| -> Language {
            let all = first.iter().flat_map(|a| second.iter().map(move |b| format!("{a}{b}")));
            all.filter(|text| text.len() <= LONGEST).collect()
        };
        match self {
            Self::Text(text) => [text.to_string()].into(),
            Self::Either => ["a".into(), "b".into()].into(),
            Self::Rule(rule) => rules[*rule].clone(),
            Self::Pair(pair) => joined(&pair[0].language(rules), &pair[1].language(rules)),
            Self::Choice(pair) => &pair[0].language(rules) | &pair[1].language(rules),
            Self::Repeat(part, _, least, most) => {
                let once = part.language(rules);
                let powers = std::iter::successors(Some([String::new()].into()), |power| {
                    Some(joined(power, &once))
                });
                powers.take(most + 1).skip(*least).flatten().collect()
            }
        }
    }
}

#[test]
fn a_random_grammar_has_the_language_of_a_plain_recogniser() {
    let (sampler, mut rng, mut tried) = (builder().build(), StdRng::seed_from_u64(1), 0);
    let texts = (0..=LONGEST).flat_map(|length| {
        (0..1 << length).map(move |bits| (0..length).map(|at| ['a', 'b'][bits >> at & 1]).collect())
    });
    let texts: Vec<String> = texts.collect();
    for _ in 0..400 {
        let rules = NAMES.map(|_| Part::random(&mut rng, 3));
        let mut languages = vec![Language::new(); NAMES.len()];
        loop {
            let next = rules.iter().map(|rule| rule.language(&languages)).collect();
            if std::mem::replace(&mut languages, next) == languages {
                break;
            }
        }
        if languages.iter().any(Language::is_empty) {
            continue;
        }
        let grammar: String = NAMES
            .iter()
            .zip(&rules)
            .map(|(name, rule)| format!("{name} ::= {}\n", rule.written()))
            .collect();
        let first = start(&sampler, json!({"grammar": grammar}));
        first.wait_for_grammar().unwrap_or_else(|error| panic!("{grammar}{error}"));
        let accepts = |text: &&String| {
            let mut sequence = first.clone();
            ids(text).into_iter().all(|token| sequence.push(token).is_ok())
                && (sequence.finish_reason().is_some() || sequence.push(END).is_ok())
        };
        assert_eq!(
            texts.iter().filter(accepts).cloned().collect::<Language>(),
            languages[0],
            "{grammar}"
        );
        tried += 1;
    }
    assert!(tried > 200, "{tried}");
}
