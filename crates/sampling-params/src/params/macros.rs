//! The macros that turn the tables in [`declared`](super::declared) into types and methods.

/// Declares the `Stage` enum, with each stage's name and the default order.
macro_rules! stages {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// A step between the masks and the draw.
        ///
        /// A stage runs only when a parameter turns it on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Stage {
            $($(#[$doc])* $variant,)*
        }

        impl Stage {
            /// Every stage, in the order that applies when `order` is not set.
            pub const DEFAULT_ORDER: &'static [Self] = &[$(Self::$variant),*];

            /// Returns the stage's name in settings files.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

/// Declares `SamplingParams`, its builder's methods, and every method that visits all of its fields.
///
/// The comment above the table in `declared.rs` explains the syntax of a row.
macro_rules! parameters {
    ($(
        $(#[$doc:meta])* $name:ident: $type:ty
        $({ $range:ident $(, default $default:expr)? $(, switches $stage:ident)? $(, cuts $rule:ident)? })?
        $(= $argument:ty => $convert:expr)?,
    )*) => {
        /// The settings of one request.
        ///
        /// `None` means "not set". A parameter that is not set is off, and takes its value from
        /// the defaults when it is part of a [`Layer`](crate::Layer).
        ///
        /// With serde, the parameters are a map of the fields that are set. Formats that are not
        /// human-readable hold that map as JSON text, so stored parameters outlive new fields.
        #[derive(Clone, Debug, Default, PartialEq)]
        #[non_exhaustive]
        pub struct SamplingParams {
            $($(#[$doc])* pub $name: Option<$type>,)*
        }

        /// The parameters that have a default, each with its value or, if it is not set, its
        /// default.
        #[allow(missing_docs)]
        #[derive(Clone, Copy, Debug)]
        pub struct Filled {
            $($($(#[doc = stringify!($default)] pub $name: $type,)?)?)*
        }

        /// The range of each numeric parameter.
        #[allow(missing_docs)]
        pub struct Ranges {
            $($(#[doc = stringify!($range)] pub $name: Range,)?)*
            /// Mirostat's μ is not a parameter, but a filter takes it as an argument.
            pub mirostat_mu: Range,
        }

        /// The ranges of the numeric parameters. The filters check their arguments against these
        /// too.
        pub const RANGES: Ranges = Ranges { $($($name: range::$range,)?)* mirostat_mu: range::FINITE };

        /// The stages that truncate by one number.
        #[allow(missing_docs)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Rule {
            $($($($rule,)?)?)*
        }

        impl Rule {
            /// Returns the name of the rule's parameter.
            pub fn name(self) -> &'static str {
                match self {
                    $($($(Self::$rule => stringify!($name),)?)?)*
                }
            }

            /// Returns whether `value` is the default of the rule's parameter.
            pub(super) fn is_default(self, value: f32) -> bool {
                let defaults = SamplingParams::default().filled();
                match self {
                    $($($(Self::$rule => value == defaults.$name,)?)?)*
                }
            }
        }

        impl SamplingParams {
            /// The name of every parameter, in the order of declaration.
            #[doc(hidden)]
            pub const NAMES: &'static [&'static str] = &[$(stringify!($name)),*];

            /// Sets the parameter called `name` to `value`, checking only its type. Returns `false`
            /// if there is no such parameter.
            pub(crate) fn set(&mut self, name: &str, value: &Value) -> Result<bool, ParamsError> {
                match name {
                    $(stringify!($name) => {
                        let read = read_nullable(name, value);
                        $(let read = read.map_err(|error| range::$range.explain(error));)?
                        self.$name = read?;
                    })*
                    _ => return Ok(false),
                }
                Ok(true)
            }

            /// Unsets every parameter that `names` does not list, and returns the values that were
            /// removed.
            pub(crate) fn keep_only(&mut self, names: &[&str]) -> Self {
                let mut removed = Self::default();
                $(if !names.contains(&stringify!($name)) {
                    removed.$name = self.$name.take();
                })*
                removed
            }

            /// Writes the parameters that are set as a map under their native names.
            pub(crate) fn to_value(&self) -> Value {
                let fields = [$((stringify!($name), self.$name.as_ref().map(Field::write))),*];
                let mut entries = Vec::new();
                for (name, value) in fields {
                    if let Some(value) = value {
                        entries.push((Value::Text(name.to_owned()), value));
                    }
                }
                Value::Map(entries)
            }

            /// Returns the numbers that have defaults, with the default wherever one is not set.
            #[doc(hidden)]
            pub fn filled(&self) -> Filled {
                Filled { $($($($name: self.$name.unwrap_or($default),)?)?)* }
            }

            /// Checks each number that is set against its declared range.
            pub(super) fn validate_ranges(&self) -> Result<(), ParamsError> {
                $($(if let Some(value) = self.$name {
                    range::$range.check_as(stringify!($name), value as f32, value)?;
                })?)*
                Ok(())
            }

            /// Runs the checks that each value's own type has, such as those of a watermark's map.
            pub(super) fn validate_contents(&self) -> Result<(), ParamsError> {
                $(if let Some(value) = &self.$name {
                    Field::validate(value)?;
                })*
                Ok(())
            }

            /// Refuses a token id that is past the vocabulary, in any parameter.
            pub(super) fn validate_ids(&self, vocab_size: usize) -> Result<(), ParamsError> {
                $(if let Some(value) = &self.$name {
                    value.check_ids(stringify!($name), vocab_size)?;
                })*
                Ok(())
            }

            /// Returns the rule and the number of a stage that truncates by one number. Returns
            /// `None` for any other stage, and for one whose number is unset.
            pub(super) fn cut(&self, stage: Stage) -> Option<(Rule, f32)> {
                match stage {
                    $($($(Stage::$rule => Some((Rule::$rule, self.$name?)),)?)?)*
                    _ => None,
                }
            }

            /// Unsets every number that is at its default.
            pub(super) fn unset_defaults(&mut self) {
                $($($(if self.$name == Some($default) {
                    self.$name = None;
                })?)?)*
            }

            /// Unsets every parameter that turns `stage` on.
            pub(crate) fn turn_off(&mut self, stage: Stage) {
                $($(
                    $(if stage == Stage::$stage {
                        self.$name = None;
                    })?
                    $(if stage == Stage::$rule {
                        self.$name = None;
                    })?
                )?)*
            }

            /// Returns these parameters, with those that are not set taken from `defaults`.
            pub(crate) fn or(self, defaults: Self) -> Self {
                Self {
                    $($name: self.$name.or(defaults.$name),)*
                }
            }
        }

        impl ParamsBuilder {
            $(parameters!(@setter $(#[$doc])* $name: $type $(= $argument => $convert)?);)*
        }
    };
    (@setter $(#[$doc:meta])* $name:ident: $type:ty) => {
        parameters!(@setter $(#[$doc])* $name: $type = $type => std::convert::identity);
    };
    (@setter $(#[$doc:meta])* $name:ident: $type:ty = $argument:ty => $convert:expr) => {
        $(#[$doc])*
        pub fn $name(mut self, value: $argument) -> Self {
            self.params.$name = Some($convert(value));
            self
        }
    };
}

/// Declares `CLAIMANTS`, the table of the settings that exclude others, and the type of its rows.
macro_rules! claims {
    ($($name:ident: [$($claim:expr),+], when $is_on:expr $(, shown by $show:expr)?;)*) => {
        /// A parameter that rules out some others while it is on.
        pub(crate) struct Claimant {
            pub(crate) claims: &'static [Claim],
            /// Returns whether the parameter takes effect. Its claims hold only then.
            pub(crate) is_on: fn(&SamplingParams) -> bool,
            /// Returns whether the parameter has a value, even one that leaves it off.
            pub(crate) is_set: fn(&SamplingParams) -> bool,
            pub(crate) unset: fn(&mut SamplingParams),
            /// Returns the words by which an error names the setting, such as `mirostat 2`.
            pub(crate) label: fn(&SamplingParams) -> String,
        }

        /// Every parameter that has a claim, in the order in which errors name them.
        pub(crate) const CLAIMANTS: &[Claimant] = {
            use Claim::*;
            &[$(Claimant {
                claims: &[$($claim),+],
                is_on: $is_on,
                is_set: |params| params.$name.is_some(),
                unset: |params| params.$name = None,
                label: claims!(@label $name $($show)?),
            }),*]
        };
    };
    (@label $name:ident) => {
        |_| stringify!($name).to_owned()
    };
    (@label $name:ident $show:expr) => {
        |params| match params.$name {
            Some(value) => format!("{} {}", stringify!($name), $show(value)),
            None => stringify!($name).to_owned(),
        }
    };
}

pub(super) use {claims, parameters, stages};
