//! Reading the arguments and the conditions of parametric rules, whose parameter is a word of 64 bits.

use llguidance::earley::{ParamCond, ParamExpr, ParamRef, ParamValue};

use super::scanner::Scanner;

/// The most conditions inside each other. llguidance evaluates them by recursion, on the thread that decodes.
const DEEPEST_CONDITION: usize = 100;

impl Scanner<'_> {
    /// Reads what follows the `::` in the use of a rule.
    pub(super) fn argument(&mut self) -> Result<ParamExpr, String> {
        if self.rest.starts_with(|first: char| first.is_ascii_digit()) {
            return Ok(ParamExpr::Const(ParamValue(self.bits()?)));
        }
        if self.take("_") {
            return Ok(ParamExpr::SelfRef);
        }
        let function = self.name()?;
        self.expect("(")?;
        let argument = match function {
            "incr" => ParamExpr::Incr(self.bit_range()?),
            "decr" => ParamExpr::Decr(self.bit_range()?),
            "bit_and" => ParamExpr::BitAnd(ParamValue(self.bits()?)),
            "bit_or" => ParamExpr::BitOr(ParamValue(self.bits()?)),
            "set_bit" => ParamExpr::BitOr(ParamValue(1 << self.bit_index()?)),
            "clear_bit" => ParamExpr::BitAnd(ParamValue(!(1 << self.bit_index()?))),
            _ => return Err(format!("{function:.60} is no function of a parameter")),
        };
        self.expect(")")?;
        Ok(argument)
    }

    /// Reads a condition that is inside `depth` others.
    pub(super) fn condition(&mut self, depth: usize) -> Result<ParamCond, String> {
        if depth == DEEPEST_CONDITION {
            return Err(format!("conditions nest past the limit of {DEEPEST_CONDITION}"));
        }
        let function = self.name()?;
        if function == "true" {
            return Ok(ParamCond::True);
        }
        self.expect("(")?;
        let condition = match function {
            "not" => ParamCond::Not(self.condition(depth + 1)?.into()),
            "and" | "or" => {
                let left = self.condition(depth + 1)?.into();
                self.expect(",")?;
                let right = self.condition(depth + 1)?.into();
                if function == "and" {
                    ParamCond::And(left, right)
                } else {
                    ParamCond::Or(left, right)
                }
            }
            "bit_clear" => ParamCond::EQ(ParamRef::single_bit(self.bit_index()?), ParamValue(0)),
            "bit_set" => ParamCond::EQ(ParamRef::single_bit(self.bit_index()?), ParamValue(1)),
            "is_zeros" => ParamCond::EQ(self.bit_range()?, ParamValue(0)),
            "is_ones" => {
                let range = self.bit_range()?;
                ParamCond::EQ(range, ParamValue(u64::MAX >> (64 - range.len())))
            }
            comparison => self.comparison(comparison)?,
        };
        self.expect(")")?;
        Ok(condition)
    }

    /// Reads the two operands of a function that compares some bits, or the count of those that are set, with a number.
    fn comparison(&mut self, function: &str) -> Result<ParamCond, String> {
        let range = self.bit_range()?;
        self.expect(",")?;
        Ok(match function {
            "eq" => ParamCond::EQ(range, ParamValue(self.bits()?)),
            "ne" => ParamCond::NE(range, ParamValue(self.bits()?)),
            "lt" => ParamCond::LT(range, ParamValue(self.bits()?)),
            "le" => ParamCond::LE(range, ParamValue(self.bits()?)),
            "gt" => ParamCond::GT(range, ParamValue(self.bits()?)),
            "ge" => ParamCond::GE(range, ParamValue(self.bits()?)),
            "bit_count_eq" => ParamCond::BitCountEQ(range, self.count()?),
            "bit_count_ne" => ParamCond::BitCountNE(range, self.count()?),
            "bit_count_lt" => ParamCond::BitCountLT(range, self.count()?),
            "bit_count_le" => ParamCond::BitCountLE(range, self.count()?),
            "bit_count_gt" => ParamCond::BitCountGT(range, self.count()?),
            "bit_count_ge" => ParamCond::BitCountGE(range, self.count()?),
            _ => return Err(format!("{function:.60} is no condition")),
        })
    }

    fn bit_index(&mut self) -> Result<u8, String> {
        let index = self.count()?;
        if index < 64 { Ok(index) } else { Err("expected a bit from 0 to 63".into()) }
    }

    /// Reads `_` for all the bits, or `[start:end]` for some of them.
    fn bit_range(&mut self) -> Result<ParamRef, String> {
        if self.take("_") {
            return Ok(ParamRef::full());
        }
        self.expect("[")?;
        let start = self.bit_index()?;
        self.expect(":")?;
        let end = self.count()?;
        if end <= start || end > 64 {
            return Err(format!("expected an end from {} to 64", start + 1));
        }
        self.expect("]")?;
        Ok(ParamRef::new(start, end))
    }
}
