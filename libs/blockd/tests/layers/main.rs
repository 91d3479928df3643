//! The storage engine, tested through its public surface. Every random test is seeded.

mod capture;
mod damage;
mod format;
mod model;
mod rig;
mod sharing;
mod top;
