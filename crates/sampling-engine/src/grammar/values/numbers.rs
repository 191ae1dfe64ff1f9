//! The numbers within a range, as terminals.
//!
//! A number is a sign and a *magnitude*. Every range of magnitudes is made from two expressions for each of its ends:
//! the magnitudes below that end, and those equal to it. A lexer can intersect and negate those.

use serde_json::json;

use super::lark::{Expr, Lark};
use crate::schema::{Bound, Numbers};

const WHOLE_MAGNITUDE: &str = "0|[1-9][0-9]*";
const DECIMAL_MAGNITUDE: &str = r"(0|[1-9][0-9]*)(\.[0-9]+)?";
/// The magnitudes with an exponent. It is bounded so that the number fits an f64, as parsers of JSON demand.
const MAGNITUDE_WITH_EXPONENT: &str = concat!(
    r"(0|[1-9][0-9]*)(\.[0-9]+)?[eE][+-]?[0-9]{1,2}",
    r"|[0-9](\.[0-9]+)?[eE](\+?([0-2][0-9]{2}|30[0-7])|-[0-9]{3})",
);
const ZERO: &str = r"0(\.0+)?([eE].*)?";

/// Returns the numbers that meet the conditions.
pub(super) fn write(lark: &mut Lark, numbers: &Numbers) -> Expr {
    if let Some(step) = numbers.multiple_of {
        return multiples(lark, numbers, step);
    }
    let Numbers { lowest, highest, are_whole, .. } = numbers;
    let mut options = Vec::new();
    if highest.as_ref().is_none_or(|highest| highest.value() >= 0.0) {
        let smallest = lowest.as_ref().filter(|lowest| lowest.value() >= 0.0);
        options.push(magnitudes(lark, *are_whole, smallest, highest.as_ref()));
    }
    if lowest.as_ref().is_none_or(|lowest| lowest.value() < 0.0) {
        let smallest = highest.as_ref().filter(|highest| highest.value() <= 0.0);
        let magnitudes = magnitudes(lark, *are_whole, smallest, lowest.as_ref());
        options.push(lark.fuse(&[Expr::text("-"), magnitudes]));
    }
    lark.any_of(options)
}

/// Only llguidance's own compiler of schemas can make a lexer for multiples, so they are handed to that.
fn multiples(lark: &mut Lark, numbers: &Numbers, step: f64) -> Expr {
    let mut schema = json!({
        "type": if numbers.are_whole { "integer" } else { "number" },
        "multipleOf": step,
        "x-guidance": {"whitespace_flexible": false},
    });
    for (bound, [inclusive, exclusive]) in [
        (&numbers.lowest, ["minimum", "exclusiveMinimum"]),
        (&numbers.highest, ["maximum", "exclusiveMaximum"]),
    ] {
        if let Some(bound) = bound {
            schema[if bound.is_included { inclusive } else { exclusive }] =
                bound.number.clone().into();
        }
    }
    lark.rule(format!("%json {schema}"))
}

/// Returns the magnitudes from that of `smallest` to that of `largest`.
fn magnitudes(
    lark: &mut Lark,
    are_whole: bool,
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
    let digits = match bound.number.as_i128() {
        Some(integer) => integer.unsigned_abs().to_string(),
        // Rust writes an f64 with no exponent and no trailing zero.
        None => bound.value().abs().to_string(),
    };
    let (whole, fraction) = digits.split_once('.').unwrap_or((&digits, ""));
    let mut patterns = below(whole, fraction);
    if takes_equal {
        patterns.push(match (whole, fraction) {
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
