//! What every source and every target must do. A connector joins with one line in each file.

/// Makes a module of tests for each connector, with one test for each case.
macro_rules! suite {
    (@tests $attributes:tt $fixture:ty, [$($case:ident,)*]) => {
        $(suite!(@test $attributes $fixture, $case);)*
    };
    (@test [$($attribute:meta)*] $fixture:ty, $case:ident) => {
        #[test]
        $(#[$attribute])*
        fn $case() {
            super::$case::<$fixture>();
        }
    };
    ($cases:tt $($(#[$attribute:meta])* $module:ident: $fixture:ty,)*) => {
        $(mod $module {
            suite!(@tests [$($attribute)*] $fixture, $cases);
        })*
    };
}

mod modes;
mod sources;
mod targets;
