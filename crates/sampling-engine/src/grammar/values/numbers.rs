//! The numbers within a range, as terminals.
//!
//! A number is a sign and a *magnitude*. Every range of magnitudes is made from two expressions for each of its ends:
//! the magnitudes below that end, and those equal to it. A lexer can intersect and negate those.

use serde_json::Number;

use super::lark::{Expr, Lark};
use crate::schema::numbers::{Bound, Ending, Numbers, Step, decimal_digits};

const WHOLE_MAGNITUDE: &str = "0|[1-9][0-9]*";
const DECIMAL_MAGNITUDE: &str = r"(0|[1-9][0-9]*)(\.[0-9]+)?";
/// The magnitudes with an exponent. It is bounded so that a parser's f64 neither overflows nor rounds to zero.
const MAGNITUDE_WITH_EXPONENT: &str = concat!(
    r"(0|[1-9][0-9]*)(\.[0-9]+)?[eE][+-]?[0-9]{1,2}",
    r"|[0-9](\.[0-9]+)?[eE][+-]?([0-2][0-9]{2}|30[0-7])",
);
const ZERO: &str = r"0(\.0+)?([eE].*)?";

/// Returns the numbers that meet the conditions.
pub(super) fn write(lark: &mut Lark, numbers: &Numbers) -> Expr {
    let Numbers { lowest, highest, are_whole, multiple_of } = numbers;
    let mut multiples = None;
    if let Some(step) = *multiple_of {
        let Some(ending) = step.ending() else {
            return match numbers.few_multiples(step) {
                Some(counts) => listed_multiples(lark, counts, step, *are_whole),
                None => counted_multiples(lark, numbers, step),
            };
        };
        multiples = Some(lark.regex(&with_ending(&ending)));
    }
    let mut magnitudes = |smallest: Option<&Bound>, largest: Option<&Bound>| {
        magnitudes(lark, *are_whole, multiples.clone(), smallest, largest)
    };
    let mut options = Vec::new();
    if highest.as_ref().is_none_or(|highest| highest.value() >= 0.0) {
        let smallest = lowest.as_ref().filter(|lowest| lowest.value() >= 0.0);
        options.push(magnitudes(smallest, highest.as_ref()));
    }
    if lowest.as_ref().is_none_or(|lowest| lowest.value() < 0.0) {
        let smallest = highest.as_ref().filter(|highest| highest.value() <= 0.0);
        let negative = magnitudes(smallest, lowest.as_ref());
        options.push(lark.fuse(&[Expr::text("-"), negative]));
    }
    lark.any_of(options)
}

/// Matches a number that a schema lists. One that is whole can be written with no fraction, however the schema has it.
pub(super) fn constant(lark: &mut Lark, number: &Number) -> Expr {
    let mut texts = vec![number.to_string()];
    if let Some(value) = number.as_f64().filter(|_| number.is_f64()) {
        texts.push(value.to_string());
    }
    texts.dedup();
    lark.any_of(texts.iter().map(|text| Expr::text(text)).collect())
}

/// Returns an expression for the magnitudes that have this ending. It matches some texts that are no number too.
fn with_ending(&Ending { last_place, len, divisor }: &Ending) -> String {
    // The digits in the places from `first_place` up are free.
    let first_place = last_place + len as i32;
    let free_places = (-first_place).max(0);
    let whole_len = first_place.max(0) as usize;
    let zeros = "0".repeat(last_place.max(0) as usize);
    let option = |value: u64| {
        // The leading 1 keeps the value's leading zeros.
        let digits = format!("{}{zeros}", 10u64.pow(len) + value);
        let (whole, fraction) = digits[1..].split_at(whole_len);
        let unpadded = match whole.trim_start_matches('0') {
            "" => "0",
            unpadded => unpadded,
        };
        match fraction.trim_end_matches('0') {
            "" => format!(r"([0-9]*{whole}|{unpadded})(\.[0-9]{{0,{free_places}}}0*)?"),
            fraction => format!(r"([0-9]*{whole}|{unpadded})\.[0-9]{{{free_places}}}{fraction}0*"),
        }
    };
    (0..10u64.pow(len)).step_by(divisor as usize).map(option).collect::<Vec<_>>().join("|")
}

/// Matches the numbers that are these `counts` of the last place of `step`.
fn listed_multiples(
    lark: &mut Lark,
    counts: impl Iterator<Item = i128>,
    step: Step,
    are_whole: bool,
) -> Expr {
    let unit = 10u128.pow(step.places);
    let option = |count: i128| {
        let sign = if count < 0 { "-" } else { "" };
        let whole = count.unsigned_abs() / unit;
        // The leading 1 keeps the fraction's leading zeros.
        match (unit + count.unsigned_abs() % unit).to_string()[1..].trim_end_matches('0') {
            "" if are_whole => format!("{sign}{whole}"),
            "" => format!(r"{sign}{whole}(\.0+)?"),
            fraction => format!(r"{sign}{whole}\.{fraction}0*"),
        }
    };
    lark.regex(&counts.map(option).collect::<Vec<_>>().join("|"))
}

/// Matches multiples by having the lexer count remainders. It wants all the decimal places of a step written out. So
/// each smaller number of places gets a step of its own, which lets 0.3 be a multiple of 0.15.
fn counted_multiples(lark: &mut Lark, numbers: &Numbers, step: Step) -> Expr {
    let mut options = Vec::new();
    for places in 0..=step.places {
        let Some(step) = step.common_with(Step { digits: 1, places }) else { continue };
        let Some([first, last]) = numbers.counted_range(step) else { continue };
        if step.as_counted().is_none() {
            continue;
        }
        let bound = |count: i128| {
            let number = match step.places {
                0 => Number::from(count as i64),
                places => Number::from_f64(count as f64 / 10u64.pow(places) as f64)?,
            };
            Some(Bound { number, is_included: true })
        };
        let range = Numbers {
            lowest: first.and_then(bound),
            highest: last.and_then(bound),
            are_whole: step.places == 0,
            multiple_of: None,
        };
        let multiples = format!("\"-\"? %multiples {} {}", step.digits, step.places);
        let wanted = [write(lark, &range), lark.terminal(multiples)];
        options.push(lark.all_of(&wanted, Vec::new()));
    }
    lark.any_of(options)
}

/// Returns the magnitudes from that of `smallest` to that of `largest`. With `multiples`, they have to match that too.
fn magnitudes(
    lark: &mut Lark,
    are_whole: bool,
    multiples: Option<Expr>,
    smallest: Option<&Bound>,
    largest: Option<&Bound>,
) -> Expr {
    // An exponent cannot be compared digit by digit, so it is allowed only where the bounds ask about the sign alone.
    let takes_exponent =
        largest.is_none() && smallest.is_none_or(|smallest| smallest.value() == 0.0);
    let all = match (are_whole, takes_exponent) {
        (true, _) => lark.regex(WHOLE_MAGNITUDE),
        (false, false) => lark.regex(DECIMAL_MAGNITUDE),
        (false, true) => lark.regex(&format!("{DECIMAL_MAGNITUDE}|{MAGNITUDE_WITH_EXPONENT}")),
    };
    let mut wanted = vec![all];
    wanted.extend(multiples);
    if let Some(largest) = largest {
        let options = up_to(lark, largest, largest.is_included);
        wanted.push(lark.any_of(options));
    }
    let unwanted = smallest.map(|smallest| up_to(lark, smallest, !smallest.is_included));
    lark.all_of(&wanted, unwanted.unwrap_or_default())
}

/// Returns terminals that between them match the magnitudes below that of `bound`, and with `takes_equal` also those
/// equal to it. They match other texts too, such as some with leading zeros.
fn up_to(lark: &mut Lark, bound: &Bound, takes_equal: bool) -> Vec<Expr> {
    let (whole, fraction) = decimal_digits(&bound.number);
    let mut patterns = below(&whole, &fraction);
    if takes_equal {
        patterns.push(match (whole.as_str(), fraction.as_str()) {
            ("0", "") => ZERO.to_owned(),
            (_, "") => format!(r"{whole}(\.0+)?"),
            _ => format!(r"{whole}\.{fraction}0*"),
        });
    }
    if patterns.is_empty() { Vec::new() } else { vec![lark.regex(&patterns.join("|"))] }
}

/// Returns expressions for the magnitudes below the one with these digits before and after its point.
fn below(whole: &str, fraction: &str) -> Vec<String> {
    const ANY_FRACTION: &str = r"(\.[0-9]+)?";
    let nonzero_digits = |digits: &str| -> Vec<(usize, u8)> {
        digits
            .bytes()
            .map(|digit| digit - b'0')
            .enumerate()
            .filter(|&(_, digit)| digit > 0)
            .collect()
    };
    let mut patterns = Vec::new();
    if whole.len() > 1 {
        patterns.push(format!("[0-9]{{1,{}}}{ANY_FRACTION}", whole.len() - 1));
    }
    for (at, digit) in nonzero_digits(whole) {
        let later_count = whole.len() - at - 1;
        patterns.push(format!(
            "{}[0-{}][0-9]{{{later_count}}}{ANY_FRACTION}",
            &whole[..at],
            digit - 1
        ));
    }
    if !fraction.is_empty() {
        patterns.push(format!(r"{whole}(\.0+)?"));
    }
    for (at, digit) in nonzero_digits(fraction) {
        patterns.push(format!(r"{whole}\.{}[0-{}][0-9]*", &fraction[..at], digit - 1));
        // A fraction that stops before the bound's last digit is smaller too.
        if at + 1 < fraction.len() {
            patterns.push(format!(r"{whole}\.{}0*", &fraction[..=at]));
        }
    }
    patterns
}
