//! The storage engine, tested through its public surface. Every random test is seeded.

mod blobs;
mod capture;
mod damage;
mod foreign;
mod format;
mod model;
mod rig;
mod sharing;
mod store;
mod top;
mod wrap;
