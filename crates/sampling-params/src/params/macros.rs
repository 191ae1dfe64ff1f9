//! What the lists in [`declared`](super::declared) expand to.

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

            /// The name used in settings files.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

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

        /// The parameters that have a default, with that in place of what is not set.
        #[allow(missing_docs)]
        #[derive(Clone, Copy, Debug)]
        pub struct Filled {
            $($($(#[doc = stringify!($default)] pub $name: $type,)?)?)*
        }

        /// The range of each number. Mirostat's μ is a filter's argument, and no parameter.
        #[allow(missing_docs)]
        pub struct Ranges {
            $($(#[doc = stringify!($range)] pub $name: Range,)?)*
            pub mirostat_mu: Range,
        }

        /// The ranges, which the filters check their arguments against too.
        pub const RANGES: Ranges = Ranges { $($($name: range::$range,)?)* mirostat_mu: range::FINITE };

        /// The stages that truncate by one number.
        #[allow(missing_docs)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Rule {
            $($($($rule,)?)?)*
        }

        impl SamplingParams {
            pub(crate) const NAMES: &'static [&'static str] = &[$(stringify!($name)),*];

            /// Sets the parameter called `name`, and returns whether there is one.
            pub(crate) fn set(&mut self, name: &str, value: &Value) -> Result<bool, ParamsError> {
                match name {
                    $(stringify!($name) => {
                        self.$name = read_nullable(name, value)$(.map_err(|error| range::$range.explain(error)))??
                    })*
                    _ => return Ok(false),
                }
                Ok(true)
            }

            /// Unsets every parameter but those of these names, and returns the others.
            pub(crate) fn keep_only(&mut self, names: &[&str]) -> Self {
                Self { $($name: self.$name.take_if(|_| !names.contains(&stringify!($name))),)* }
            }

            pub(crate) fn to_value(&self) -> Value {
                let fields = [$((stringify!($name), self.$name.as_ref().map(Field::write))),*];
                let entry = |(name, value): (&str, Option<Value>)| {
                    Some((Value::Text(name.to_owned()), value?))
                };
                Value::Map(fields.into_iter().filter_map(entry).collect())
            }

            #[doc(hidden)]
            pub fn filled(&self) -> Filled {
                Filled { $($($($name: self.$name.unwrap_or($default),)?)?)* }
            }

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

            pub(super) fn validate_ids(&self, vocab_size: usize) -> Result<(), ParamsError> {
                $(if let Some(value) = &self.$name {
                    value.check_ids(stringify!($name), vocab_size)?;
                })*
                Ok(())
            }

            /// The rule of a stage that truncates by one number, and that number unless it is off.
            pub(super) fn cut(&self, stage: Stage) -> Option<(Rule, f32)> {
                let off = Self::default().filled();
                match stage {
                    $($($(Stage::$rule => Some((Rule::$rule, self.$name.filter(|&value| value != off.$name)?)),)?)?)*
                    _ => None,
                }
            }

            /// Unsets whatever turns `stage` on.
            pub(crate) fn turn_off(&mut self, stage: Stage) {
                $($($(self.$name.take_if(|_| stage == Stage::$stage);)? $(self.$name.take_if(|_| stage == Stage::$rule);)?)?)*
            }

            /// These parameters, with those that are not set taken from `defaults`.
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
