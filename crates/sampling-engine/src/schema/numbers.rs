//! The conditions on a number.
//!
//! A decimal fraction such as 0.1 is not exact in binary, and an f64 rounds the largest integers. So multiples are worked
//! out on the numbers' decimal digits, as whole counts of a step's last place.

use std::cmp::Ordering;

use serde_json::Number;

/// The most decimal places of a [`Step`]. With it, the digits of any two steps fit an i128 when they are aligned.
const MOST_PLACES: u32 = 18;

/// The most digits that the last places of a number are searched for, to tell whether it is a multiple.
const LONGEST_ENDING: u32 = 3;

/// The most multiples in a range that a grammar lists one by one.
const MOST_LISTED: i128 = 256;

/// The largest step, once its decimal point is taken out, that is enforced by counting remainders. A lexer has a state
/// for each remainder.
const MOST_REMAINDERS: u64 = 1 << 20;
/// The largest such step beside a bound other than zero. The lexer may then have to search all the remainders for each
/// number of digits.
const MOST_REMAINDERS_BESIDE_BOUND: u64 = 5_000;
/// The largest such step whose masks also stay within the budget of an untrusted request.
const MOST_SAFE_REMAINDERS: u64 = 500;
/// The most decimal places of such a step. llguidance counts its remainders in a u32.
const MOST_COUNTED_PLACES: u32 = 8;

/// The reason for leaving out a `multipleOf`.
pub(super) const TOO_MANY_DIGITS: &str = "it or a bound beside it has too many digits";

/// The conditions on a number.
#[derive(Clone, Debug, Default)]
pub(crate) struct Numbers {
    pub(crate) are_whole: bool,
    pub(crate) lowest: Option<Bound>,
    pub(crate) highest: Option<Bound>,
    /// If the numbers are whole, then so is this step, and it is more than 1.
    pub(crate) multiple_of: Option<Step>,
}

/// One end of a range of numbers.
#[derive(Clone, Debug)]
pub(crate) struct Bound {
    /// The number as the document has it, since an f64 would round the limits of the 64-bit integers.
    pub(crate) number: Number,
    pub(crate) is_included: bool,
}

/// The value of a `multipleOf`, which is `digits` with a decimal point before the last `places` of them. A fraction does
/// not end with a zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Step {
    pub(crate) digits: u64,
    pub(crate) places: u32,
}

/// Returns the digits of a number's magnitude before and after its point. The second part has no trailing zero.
pub(crate) fn decimal_digits(number: &Number) -> (String, String) {
    let digits = match number.as_i128() {
        Some(integer) => integer.unsigned_abs().to_string(),
        // Rust writes an f64 with no exponent and no trailing zero.
        None => number.as_f64().unwrap_or_default().abs().to_string(),
    };
    let (whole, fraction) = digits.split_once('.').unwrap_or((&digits, ""));
    (whole.into(), fraction.into())
}

/// Moves a number's point `places` to the right. Returns the result rounded down, and whether nothing was lost by that.
/// A result that is too large to compute with gives `None`.
fn shifted(number: &Number, places: u32) -> Option<(i128, bool)> {
    let places = places as usize;
    let (whole, fraction) = decimal_digits(number);
    let magnitude: i128 = format!("{whole}{fraction:0<places$.places$}").parse().ok()?;
    let is_exact = fraction.len() <= places;
    let is_negative = number.as_f64()? < 0.0;
    let floor = if is_negative { -magnitude - i128::from(!is_exact) } else { magnitude };
    (magnitude < i128::MAX / 4).then_some((floor, is_exact))
}

/// Compares two numbers by value, and exactly if both are integers.
pub(super) fn compare(left: &Number, right: &Number) -> Ordering {
    match (left.as_i128(), right.as_i128()) {
        (Some(left), Some(right)) => left.cmp(&right),
        _ => left.as_f64().partial_cmp(&right.as_f64()).unwrap_or(Ordering::Equal),
    }
}

impl Bound {
    pub(crate) fn value(&self) -> f64 {
        self.number.as_f64().unwrap_or_default()
    }
}

impl Step {
    pub(super) const ONE: Self = Self { digits: 1, places: 0 };

    /// Reads a positive number. The result is `None` if it has too many digits.
    pub(super) fn new(number: &Number) -> Option<Self> {
        let (whole, fraction) = decimal_digits(number);
        let places = u32::try_from(fraction.len()).ok().filter(|&places| places <= MOST_PLACES)?;
        Some(Self { digits: format!("{whole}{fraction}").parse().ok()?, places })
    }

    /// Returns the least common multiple of two steps, or `None` if it has too many digits.
    pub(crate) fn common_with(self, other: Self) -> Option<Self> {
        let mut places = self.places.max(other.places);
        let [left, right] =
            [self, other].map(|step| u128::from(step.digits) * 10u128.pow(places - step.places));
        let mut divisor = left;
        let mut remainder = right;
        while remainder != 0 {
            (divisor, remainder) = (remainder, divisor % remainder);
        }
        let mut digits = (left / divisor).checked_mul(right)?;
        while places > 0 && digits.is_multiple_of(10) {
            digits /= 10;
            places -= 1;
        }
        Some(Self { digits: digits.try_into().ok()?, places })
    }

    /// Returns an f64 that llguidance reads as this step, if there is one.
    ///
    /// It multiplies by ten until there is no fraction, which turns 0.07 into 7.000000000000001. One of the neighbouring
    /// f64s usually comes out right.
    pub(crate) fn as_counted(self) -> Option<f64> {
        if self.digits > MOST_REMAINDERS || self.places > MOST_COUNTED_PLACES {
            return None;
        }
        let digits = self.digits as f64;
        let nearest = digits / 10u64.pow(self.places) as f64;
        let mut candidates = [0, -1, 1, -2, 2]
            .map(|distance| f64::from_bits(nearest.to_bits().wrapping_add_signed(distance)))
            .into_iter();
        candidates.find(|&value| (0..self.places).fold(value, |value, _| value * 10.0) == digits)
    }

    /// Says how a number's last digits show that it is a multiple, as they do for steps such as 0.01, 0.25 and 500.
    /// The result is `None` for a step such as 3, where all the digits count.
    pub(crate) fn ending(self) -> Option<Ending> {
        let mut divisor = self.digits;
        let mut last_place = -(self.places as i32);
        while divisor.is_multiple_of(10) {
            divisor /= 10;
            last_place += 1;
        }
        let len = (0..=LONGEST_ENDING).find(|&len| 10u64.pow(len).is_multiple_of(divisor))?;
        Some(Ending { last_place, len, divisor })
    }
}

/// A number is a multiple of some step if it has only zeros after `last_place`, and if the `len` digits up to that place
/// are a multiple of `divisor`.
#[cfg_attr(not(feature = "guided"), allow(dead_code))]
pub(crate) struct Ending {
    /// The power of ten of a digit: 0 for the units, and -1 for the tenths.
    pub(crate) last_place: i32,
    pub(crate) len: u32,
    pub(crate) divisor: u64,
}

impl Numbers {
    pub(super) fn contain(&self, number: &Number) -> bool {
        let is_on_side = |bound: &Option<Bound>, side: Ordering| {
            bound.as_ref().is_none_or(|bound| match compare(number, &bound.number) {
                Ordering::Equal => bound.is_included,
                order => order == side,
            })
        };
        // A number that is too large to compute with is given the benefit of the doubt.
        let is_multiple = self.step().is_none_or(|step| {
            shifted(number, step.places)
                .is_none_or(|(count, is_exact)| is_exact && count % i128::from(step.digits) == 0)
        });
        is_multiple
            && is_on_side(&self.lowest, Ordering::Greater)
            && is_on_side(&self.highest, Ordering::Less)
    }

    /// The distance from each of the numbers to the next, if they have one.
    fn step(&self) -> Option<Step> {
        self.multiple_of.or(self.are_whole.then_some(Step::ONE))
    }

    /// Returns the first and the last multiple of `step` between the bounds, as counts of the step's last place. An end
    /// is `None` if it has no bound, or one that is too large to compute with.
    fn outer_multiples(&self, step: Step) -> [Option<i128>; 2] {
        let digits = i128::from(step.digits);
        let first = self.lowest.as_ref().and_then(|lowest| {
            let (floor, is_exact) = shifted(&lowest.number, step.places)?;
            let least = floor + i128::from(!(is_exact && lowest.is_included));
            Some(least + (-least).rem_euclid(digits))
        });
        let last = self.highest.as_ref().and_then(|highest| {
            let (floor, is_exact) = shifted(&highest.number, step.places)?;
            let most = floor - i128::from(is_exact && !highest.is_included);
            Some(most - most.rem_euclid(digits))
        });
        [first, last]
    }

    /// Returns the range in which a grammar counts the remainders by `step`, as counts of the step's last place. An end
    /// that is `None` is open. The whole is `None` if the range has no multiple.
    ///
    /// llguidance does that counting, and holds bounds as f64. So a bound is drawn in to where an f64 is still exact.
    pub(crate) fn counted_range(&self, step: Step) -> Option<[Option<i128>; 2]> {
        let exact: i128 = if step.places == 0 { 1 << 53 } else { 10i128.pow(15) - 1 };
        let limit = exact - exact % i128::from(step.digits);
        let [first, last] = self.outer_multiples(step);
        let far_end = |bound: &Bound| if bound.value() < 0.0 { i128::MIN } else { i128::MAX };
        let first = self.lowest.as_ref().map(|it| first.unwrap_or(far_end(it)).max(-limit));
        let last = self.highest.as_ref().map(|it| last.unwrap_or(far_end(it)).min(limit));
        (first.unwrap_or(-limit) <= last.unwrap_or(limit)).then_some([first, last])
    }

    /// Returns all the multiples of `step` in the range, as counts of the step's last place, if there are only a few.
    pub(crate) fn few_multiples(&self, step: Step) -> Option<impl Iterator<Item = i128>> {
        let [Some(first), Some(last)] = self.outer_multiples(step) else { return None };
        let digits = i128::from(step.digits);
        let count = (last - first) / digits + 1;
        (count <= MOST_LISTED).then(|| (0..count).map(move |at| first + at * digits))
    }

    /// Whether a grammar can hold the step. With `must_be_safe`, its masks must also be sure to stay within budget.
    pub(super) fn has_enforceable_step(&self, must_be_safe: bool) -> bool {
        self.multiple_of.is_none_or(|step| {
            let has_bound = self.lowest.iter().chain(&self.highest).any(|it| it.value() != 0.0);
            let most = match (must_be_safe, has_bound) {
                (true, _) => MOST_SAFE_REMAINDERS,
                (false, true) => MOST_REMAINDERS_BESIDE_BOUND,
                (false, false) => MOST_REMAINDERS,
            };
            let can_count = step.digits <= most
                && step.as_counted().is_some()
                && self.counted_range(step).is_some_and(|ends| match ends {
                    [Some(first), Some(last)] => last - first > i128::from(step.digits),
                    _ => true,
                });
            can_count || step.ending().is_some() || self.few_multiples(step).is_some()
        })
    }

    pub(super) fn are_possible(&self) -> bool {
        match self.step().map(|step| self.outer_multiples(step)) {
            Some([Some(first), Some(last)]) => first <= last,
            _ => !self.end_before(self),
        }
    }

    pub(super) fn may_overlap(&self, other: &Self) -> bool {
        !self.end_before(other) && !other.end_before(self)
    }

    /// Whether this range ends before that of `other` starts.
    fn end_before(&self, other: &Self) -> bool {
        let (Some(end), Some(start)) = (&self.highest, &other.lowest) else { return false };
        match compare(&end.number, &start.number) {
            Ordering::Equal => !(end.is_included && start.is_included),
            order => order.is_lt(),
        }
    }
}
