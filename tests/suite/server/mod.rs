//! The metadata engine, as its users meet it.
