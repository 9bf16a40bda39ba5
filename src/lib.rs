//! pgpin is a PostgreSQL connection proxy. It shares backends between transactions, and keeps one for a client exactly
//! while that client holds a lock, a transaction or other session state.
//!
//! Imports point down this list, never up: [`cli`], [`admin`], [`server`], [`pool`], [`upstream`], [`session`],
//! [`auth`], [`sql`], [`net`], [`wire`], [`config`].

pub mod admin;
pub mod auth;
pub mod cli;
pub mod config;
pub mod net;
pub mod pool;
pub mod server;
pub mod session;
pub mod sql;
pub mod upstream;
pub mod wire;
