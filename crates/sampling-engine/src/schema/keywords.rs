//! Reading the keywords that put conditions on a value of one type.
//!
//! Each method takes the `parts` of one combination, and gives the conditions of all of them together.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::sync::Arc;

use regex_syntax::hir::Hir;
use serde_json::{Value, json};

use super::combine::Keywords;
use super::fits::are_equal;
use super::numbers::{Bound, Numbers, Step, TOO_MANY_DIGITS, compare};
use super::pattern::Pattern;
use super::pattern_work;
use super::read::Reader;
use super::texts::Texts;
use super::work::{COMPARISONS_PER_WORK, copying_work};
use super::{Arrays, Branch, ENDLESS_LENGTH, Lengths, NOTHING, Objects, Others, Property, Strings};

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];

/// The keywords that no grammar enforces, each with the type that it applies to if it has one.
const UNENFORCEABLE: [(&str, Option<&str>); 12] = [
    ("not", None),
    ("if", None),
    ("$dynamicRef", None),
    ("$recursiveRef", None),
    ("uniqueItems", Some("array")),
    ("contains", Some("array")),
    ("unevaluatedItems", Some("array")),
    ("propertyNames", Some("object")),
    ("dependencies", Some("object")),
    ("dependentRequired", Some("object")),
    ("dependentSchemas", Some("object")),
    ("unevaluatedProperties", Some("object")),
];

/// The work of holding one property of an object, apart from its key and its node.
const PROPERTY_WORK: usize = 6;

const MALFORMED: &str = "its value is of the wrong kind";

/// The values that `parts` have for `keyword`. Null counts as no value, as clients send it for an unused field.
fn values_of<'a>(parts: &[&'a Keywords], keyword: &str) -> Vec<&'a Value> {
    parts.iter().filter_map(|part| part.get(keyword)).filter(|value| !value.is_null()).collect()
}

/// Whether a subschema has no conditions.
fn fits_all(subschema: &Value) -> bool {
    *subschema == true || subschema.as_object().is_some_and(Keywords::is_empty)
}

/// Whether one of the [`UNENFORCEABLE`] keywords rules nothing out with this value, as generators often write them.
fn is_idle(keyword: &str, value: &Value) -> bool {
    match keyword {
        "uniqueItems" | "not" => *value == false,
        "propertyNames" => fits_all(value) || *value == json!({"type": "string"}),
        "contains" | "if" => false,
        _ => fits_all(value),
    }
}

impl<'a> Reader<'a> {
    pub(super) fn branch(&mut self, parts: &[&'a Keywords]) -> Result<Branch, &'static str> {
        // Generators write "never" as the opposite of the schema that everything fits.
        if values_of(parts, "not").into_iter().any(fits_all) {
            return Ok(Branch::default());
        }
        let types = self.types(parts)?;
        for (keyword, applies_to) in UNENFORCEABLE {
            let applies = applies_to.is_none_or(|kind| types.contains(&kind));
            if applies && !values_of(parts, keyword).iter().all(|value| is_idle(keyword, value)) {
                self.schema.leave_out(keyword, "no grammar can express it");
            }
        }

        let mut branch = Branch {
            values: self.listed_values(parts)?,
            takes_null: types.contains(&"null"),
            takes_booleans: types.contains(&"boolean"),
            ..Branch::default()
        };
        if types.contains(&"integer") {
            branch.numbers = Some(self.numbers(parts, !types.contains(&"number")));
        }
        if types.contains(&"string") {
            branch.strings = self.strings(parts)?;
        }
        if types.contains(&"array") {
            branch.arrays = Some(self.arrays(parts)?);
        }
        if types.contains(&"object") {
            branch.objects = Some(self.objects(parts)?);
        }
        Ok(branch)
    }

    /// Returns the types that all the parts allow. A list that has "number" also has "integer".
    fn types(&mut self, parts: &[&'a Keywords]) -> Result<Vec<&'static str>, &'static str> {
        let mut types = TYPES.to_vec();
        for part in parts {
            let Some(value) = part.get("type").filter(|value| !value.is_null()) else { continue };
            let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            self.work.spend(names.len())?;
            if !names.iter().all(|name| TYPES.iter().any(|known| name == known)) {
                self.schema.leave_out("type", "it names no type of JSON Schema");
                continue;
            }
            // OpenAPI's `nullable` is no keyword of JSON Schema, but generators of tools write it.
            let is_nullable =
                self.options.is_arguments && part.get("nullable").is_some_and(|it| *it == true);
            let is_named = |kind: &str| {
                names.iter().any(|name| name == kind) || (kind == "null" && is_nullable)
            };
            types.retain(|&kind| is_named(kind) || (kind == "integer" && is_named("number")));
        }
        Ok(types)
    }

    /// Returns the values that every `enum` and `const` lists, or `None` if the parts have neither keyword.
    fn listed_values(
        &mut self,
        parts: &[&'a Keywords],
    ) -> Result<Option<Vec<Value>>, &'static str> {
        let mut lists: Vec<&[Value]> = Vec::new();
        lists.extend(parts.iter().filter_map(|part| part.get("const")).map(std::slice::from_ref));
        for value in values_of(parts, "enum") {
            match value {
                Value::Array(list) => lists.push(list),
                _ => self.schema.leave_out("enum", MALFORMED),
            }
        }
        let Some((first, others)) = lists.split_first() else { return Ok(None) };
        self.work.spend(first.iter().map(copying_work).sum())?;
        let mut values = first.to_vec();
        for list in others {
            self.work.spend(values.len() * list.len())?;
            values.retain(|value| list.iter().any(|listed| are_equal(listed, value)));
        }
        Ok(Some(values))
    }

    fn lengths(
        &mut self,
        parts: &[&'a Keywords],
        fewest: &'static str,
        most: &'static str,
    ) -> Lengths {
        let fewest = self.counts(parts, fewest).into_iter().max().unwrap_or(0);
        let most = self.counts(parts, most).into_iter().min();
        Lengths {
            fewest: fewest.min(ENDLESS_LENGTH - 1),
            most: most.filter(|&most| most < ENDLESS_LENGTH),
        }
    }

    /// Returns the values of a keyword that holds a length.
    fn counts(&mut self, parts: &[&'a Keywords], keyword: &'static str) -> Vec<usize> {
        let mut counts = Vec::new();
        for value in values_of(parts, keyword) {
            match value.as_f64() {
                Some(count) if count >= 0.0 && count.fract() == 0.0 => counts.push(count as usize),
                _ => self.schema.leave_out(keyword, MALFORMED),
            }
        }
        counts
    }

    fn numbers(&mut self, parts: &[&'a Keywords], are_whole: bool) -> Numbers {
        let mut multiple_of = are_whole.then_some(Step::ONE);
        for value in values_of(parts, "multipleOf") {
            let Some(number) = value.as_number().filter(|number| number.as_f64() > Some(0.0))
            else {
                self.schema.leave_out("multipleOf", MALFORMED);
                continue;
            };
            match Step::new(number).and_then(|step| step.common_with(multiple_of.unwrap_or(step))) {
                None => self.schema.leave_out("multipleOf", TOO_MANY_DIGITS),
                common => multiple_of = common,
            }
        }
        Numbers {
            are_whole,
            lowest: self.bound(parts, ["minimum", "exclusiveMinimum"], Ordering::Greater),
            highest: self.bound(parts, ["maximum", "exclusiveMaximum"], Ordering::Less),
            // Every integer is a multiple of 1.
            multiple_of: multiple_of.filter(|&step| !(are_whole && step == Step::ONE)),
        }
    }

    /// Returns the tightest bound at one end of a range. Of two bounds, the tighter one compares to the other as
    /// `tighter`.
    fn bound(
        &mut self,
        parts: &[&'a Keywords],
        [inclusive, exclusive]: [&'static str; 2],
        tighter: Ordering,
    ) -> Option<Bound> {
        let mut tightest: Option<Bound> = None;
        for part in parts {
            // In draft 4, the exclusive keyword is a switch on the inclusive one.
            let is_switched = part.get(exclusive) == Some(&Value::Bool(true));
            for (keyword, is_included) in [(inclusive, !is_switched), (exclusive, false)] {
                let number = match part.get(keyword) {
                    Some(Value::Number(number)) => number.clone(),
                    None | Some(Value::Null) => continue,
                    Some(Value::Bool(_)) if keyword == exclusive => continue,
                    Some(_) => {
                        self.schema.leave_out(keyword, MALFORMED);
                        continue;
                    }
                };
                let order = tightest.as_ref().map_or(tighter, |old| compare(&number, &old.number));
                if order == tighter || (order.is_eq() && !is_included) {
                    tightest = Some(Bound { number, is_included });
                }
            }
        }
        tightest
    }

    /// Returns the conditions on a string, or `None` if no string meets them.
    fn strings(&mut self, parts: &[&'a Keywords]) -> Result<Option<Strings>, &'static str> {
        let mut patterns = Vec::new();
        for keyword in ["pattern", "format"] {
            for value in values_of(parts, keyword) {
                match value {
                    Value::String(text) => patterns.extend(self.pattern(keyword, text)?),
                    _ => self.schema.leave_out(keyword, MALFORMED),
                }
            }
        }
        let lengths = self.lengths(parts, "minLength", "maxLength");
        let wanted = patterns.iter().map(|pattern| &pattern.expression).collect();
        let may_exist = Texts { wanted, lengths, ..Texts::default() }.may_exist(self.work);
        Ok(may_exist.then_some(Strings { lengths, patterns }))
    }

    /// Returns the pattern that `text` stands for under `keyword`, or `None` if it is left out or only an annotation.
    fn pattern(
        &mut self,
        keyword: &'static str,
        text: &'a str,
    ) -> Result<Option<Arc<Pattern>>, &'static str> {
        self.work.spend(1 + text.len())?;
        if keyword != "format" && !self.patterns.contains_key(&(keyword, text)) {
            self.work.spend(pattern_work::of_parsing(text))?;
        }
        let pattern = self.patterns.entry((keyword, text)).or_insert_with(|| {
            if keyword == "format" {
                return Pattern::of_format(text);
            }
            Pattern::new(text)
                .map_err(|reason| self.schema.leave_out(keyword, reason))
                .ok()
                .map(Arc::new)
        });
        Ok(pattern.clone())
    }

    fn arrays(&mut self, parts: &[&'a Keywords]) -> Result<Arrays, &'static str> {
        // Each part has a list of subschemas for its first items, and perhaps one for the rest.
        let mut tuples: Vec<(&[Value], Option<&Value>)> = Vec::new();
        for part in parts {
            let get = |keyword: &str| part.get(keyword).filter(|value| !value.is_null());
            if get("prefixItems").is_some_and(|first| !first.is_array()) {
                self.schema.leave_out("prefixItems", MALFORMED);
            }
            tuples.push(match (get("prefixItems"), get("items")) {
                (Some(Value::Array(first)), rest) => (first, rest),
                // This is how the drafts before 2020 write a tuple.
                (_, Some(Value::Array(first))) => (first, get("additionalItems")),
                (_, rest) => (&[], rest),
            });
        }
        let longest = tuples.iter().map(|(first, _)| first.len()).max().unwrap_or(0);
        self.work.spend(longest * parts.len())?;
        let mut item = |index: usize| {
            self.node(
                tuples.iter().filter_map(|&(first, rest)| first.get(index).or(rest)).collect(),
            )
        };
        let first = (0..longest).map(&mut item).collect::<Result<_, _>>()?;
        let rest = item(longest)?;
        Ok(Arrays { lengths: self.lengths(parts, "minItems", "maxItems"), first, rest })
    }

    fn objects(&mut self, parts: &[&'a Keywords]) -> Result<Objects, &'static str> {
        let mut rules = Vec::new();
        for part in parts {
            rules.push(self.property_rules(part)?);
        }
        let mut required = Vec::new();
        for value in values_of(parts, "required") {
            self.work.spend(value.as_array().map_or(0, Vec::len))?;
            match value {
                Value::Array(keys) if keys.iter().all(Value::is_string) => {
                    required.extend(keys.iter().filter_map(Value::as_str));
                }
                _ => self.schema.leave_out("required", MALFORMED),
            }
        }

        let required_set: HashSet<&str> = required.iter().copied().collect();
        let pattern_count: usize = rules.iter().map(|rule| rule.patterned.len()).sum();
        let declared = rules.iter().filter_map(|rule| rule.named).flat_map(Keywords::keys);
        let mut seen = HashSet::new();
        let mut named = Vec::new();
        for key in declared.map(String::as_str).chain(required) {
            self.work.spend(PROPERTY_WORK + key.len() + rules.len() + pattern_count)?;
            if seen.insert(key) {
                for (pattern, _) in rules.iter().flat_map(|rule| &rule.patterned) {
                    self.work.spend(pattern.comparisons_to_match(key) / COMPARISONS_PER_WORK)?;
                }
                let value = self.node(rules.iter().flat_map(|rule| rule.for_key(key)).collect())?;
                named.push(Property {
                    key: key.into(),
                    value,
                    is_required: required_set.contains(key),
                });
            }
        }

        let mut patterns: Vec<Arc<Pattern>> = Vec::new();
        for (pattern, _) in rules.iter().flat_map(|rule| &rule.patterned) {
            self.work.spend(pattern_count)?;
            if !patterns.iter().any(|other| Arc::ptr_eq(other, pattern)) {
                patterns.push(pattern.clone());
            }
        }

        let is_closed = self.options.closes_objects
            && rules.iter().all(|rule| rule.rest.is_none())
            && rules.iter().any(|rule| rule.named.is_some());
        let groups = self.groups_of_keys(&patterns, &named)?;
        let mut others = Vec::with_capacity(groups.len());
        for matches in groups {
            self.work.spend(rules.len() + pattern_count + patterns.len())?;
            let matched: HashSet<*const Pattern> = (0..patterns.len())
                .filter(|&at| matches[at])
                .map(|at| Arc::as_ptr(&patterns[at]))
                .collect();
            let is_matched = |pattern: &Arc<Pattern>| matched.contains(&Arc::as_ptr(pattern));
            let value = if is_closed && matched.is_empty() {
                NOTHING
            } else {
                self.node(
                    rules.iter().flat_map(|rule| rule.subschemas(None, is_matched)).collect(),
                )?
            };
            others.push(Others { matches, value });
        }
        let lengths = self.lengths(parts, "minProperties", "maxProperties");
        Ok(Objects { lengths, named, patterns, others })
    }

    /// Sorts the keys that are not `named` into groups, each of which says whether its keys match each of `patterns`.
    /// Every pattern splits the groups so far in two, and a half with no key is dropped.
    fn groups_of_keys(
        &mut self,
        patterns: &[Arc<Pattern>],
        named: &[Property],
    ) -> Result<Vec<Vec<bool>>, &'static str> {
        let mut groups = vec![Vec::new()];
        if patterns.is_empty() {
            return Ok(groups);
        }
        let named =
            Hir::alternation(named.iter().map(|it| Hir::literal(it.key.as_bytes())).collect());
        for pattern in patterns {
            for group in std::mem::take(&mut groups) {
                self.work.spend(patterns.len())?;
                let mut keys = Texts::default();
                let mut unwanted = vec![&named];
                for (earlier, &is_match) in patterns.iter().zip(&group) {
                    let list = if is_match { &mut keys.wanted } else { &mut unwanted };
                    list.push(&earlier.expression);
                }
                // Most patterns share no key, which shows without the long list of those that a key must not match.
                keys.wanted.push(&pattern.expression);
                let may_share = keys.may_exist(self.work);
                keys.unwanted = unwanted;
                let has_matching = may_share && keys.may_exist(self.work);
                if has_matching {
                    groups.push([&group[..], &[true]].concat());
                }
                keys.unwanted.extend(keys.wanted.pop());
                if !has_matching || keys.may_exist(self.work) {
                    groups.push([&group[..], &[false]].concat());
                }
            }
        }
        Ok(groups)
    }

    fn property_rules(&mut self, part: &'a Keywords) -> Result<PropertyRules<'a>, &'static str> {
        let mut rules = PropertyRules {
            named: self.map_of(part, "properties"),
            patterned: Vec::new(),
            rest: part.get("additionalProperties").filter(|value| !value.is_null()),
        };
        for (text, subschema) in self.map_of(part, "patternProperties").into_iter().flatten() {
            match self.pattern("patternProperties", text)? {
                Some(pattern) => rules.patterned.push((pattern, subschema)),
                // The keys that this pattern was for now count among the rest, which therefore has to be free.
                None => rules.rest = Some(&Value::Bool(true)),
            }
        }
        Ok(rules)
    }

    /// Returns the value of a keyword that holds a map of subschemas.
    fn map_of(&mut self, part: &'a Keywords, keyword: &'static str) -> Option<&'a Keywords> {
        let value = part.get(keyword).filter(|value| !value.is_null())?;
        if !value.is_object() {
            self.schema.leave_out(keyword, MALFORMED);
        }
        value.as_object()
    }
}

/// What one subschema says about the properties of an object.
struct PropertyRules<'a> {
    named: Option<&'a Keywords>,
    patterned: Vec<(Arc<Pattern>, &'a Value)>,
    /// The value of `additionalProperties`.
    rest: Option<&'a Value>,
}

impl<'a> PropertyRules<'a> {
    /// The subschemas that the property `key` has to fit.
    fn for_key(&self, key: &str) -> Vec<&'a Value> {
        let own = self.named.and_then(|named| named.get(key));
        self.subschemas(own, |pattern| pattern.matches(key))
    }

    /// The subschemas of a property, given its `own` one under `properties` and the patterns that its key matches.
    fn subschemas(
        &self,
        own: Option<&'a Value>,
        is_matched: impl Fn(&Arc<Pattern>) -> bool,
    ) -> Vec<&'a Value> {
        let mut subschemas = Vec::from_iter(own);
        let matching = self.patterned.iter().filter(|(pattern, _)| is_matched(pattern));
        subschemas.extend(matching.map(|&(_, subschema)| subschema));
        if subschemas.is_empty() {
            subschemas.extend(self.rest);
        }
        subschemas
    }
}
