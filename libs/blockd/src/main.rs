//! The command line. Every command prints one line of JSON: a result or an error.

use blockd::daemon::{self, protocol};
use blockd::error::{Error, Result};
use blockd::layer::cache::Cache;
use blockd::{convert, front};
use serde_json::{Value, json};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const USAGE: &str = "usage: blockd serve --socket PATH --front-end fuse|ublk --mount DIR \
                     | import RAW OUT.lsmt | flatten OUT.raw LAYER... | probe";

fn main() -> ExitCode {
    let Some(outcome) = run().transpose() else {
        return ExitCode::SUCCESS;
    };
    let succeeded = outcome.is_ok();
    let printed = io::stdout().write_all(protocol::reply(Value::Null, outcome).as_bytes());
    if succeeded && printed.is_ok() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// `None` when the command has no result to print.
fn run() -> Result<Option<Value>> {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let args: Option<Vec<&str>> = args.iter().map(|arg| arg.to_str()).collect();
    match &args.ok_or_else(|| Error::invalid("arguments must be UTF-8"))?[..] {
        ["serve", options @ ..] if options.len() == 6 => {
            let option = |name| {
                let pair = options.chunks(2).find(|pair| pair[0] == name);
                pair.map(|pair| pair[1])
                    .ok_or_else(|| Error::invalid(USAGE))
            };
            let (socket, mount) = (
                Path::new(option("--socket")?),
                Path::new(option("--mount")?),
            );
            daemon::serve(socket, option("--front-end")?, mount).map(|()| None)
        }
        ["import", raw, out] => Ok(Some(json!(convert::import(
            Path::new(raw),
            Path::new(out)
        )?))),
        ["flatten", out, layers @ ..] if !layers.is_empty() => {
            let stack = Cache::default().open(&Vec::from_iter(layers.iter().map(PathBuf::from)))?;
            let virtual_bytes = convert::flatten(&stack, Path::new(out))?;
            Ok(Some(json!({ "path": out, "virtualBytes": virtual_bytes })))
        }
        [front::keeper::COMMAND] => front::keeper::run().map(|()| None),
        ["probe"] => Ok(Some(front::probe())),
        _ => Err(Error::invalid(USAGE)),
    }
}
