//! The command line. Every command prints one line of JSON: a result or an error.

use blockd::daemon::{self, protocol};
use blockd::error::{Error, Result};
use blockd::layer::cache::Cache;
use blockd::zfile::{self, Algorithm};
use blockd::{convert, front, warden};
use serde_json::{Value, json};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

const USAGE: &str = "usage: blockd serve --socket PATH --front-end fuse|ublk|none --mount DIR \
                     [--blobs DIR] [--linger-ms N] | import RAW OUT.lsmt | compress LAYER OUT \
                     [--block-bytes N] [--algorithm zstd|lz4] | flatten [--foreign] OUT.raw \
                     LAYER... | probe | warden RUN_DIR LINGER_MS UNTIL_MS | evict SOCKET | \
                     clear RUN_DIR";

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
        ["serve", rest @ ..] => {
            let names = [
                "--socket",
                "--front-end",
                "--mount",
                "--blobs",
                "--linger-ms",
            ];
            let [Some(socket), Some(front_end), Some(mount), blobs, linger] = options(rest, names)?
            else {
                return Err(Error::invalid(USAGE));
            };
            let blobs = blobs.map(Path::new);
            let linger = linger.map(milliseconds).transpose()?;
            daemon::serve(
                Path::new(socket),
                front_end,
                Path::new(mount),
                blobs,
                linger,
            )
            .map(|()| None)
        }
        ["warden", run_dir, linger, until] => warden::run(
            Path::new(run_dir),
            milliseconds(linger)?,
            milliseconds(until)?,
        )
        .map(|()| None),
        ["evict", socket] => Ok(Some(json!({ "killed": warden::evict(Path::new(socket))? }))),
        ["clear", run_dir] => warden::clear(Path::new(run_dir)).map(|()| Some(json!({}))),
        ["compress", layer, out, rest @ ..] => {
            let [block_bytes, algorithm] = options(rest, ["--block-bytes", "--algorithm"])?;
            let algorithm = match algorithm {
                None | Some("zstd") => Algorithm::Zstd,
                Some("lz4") => Algorithm::Lz4,
                Some(other) => {
                    return Err(Error::invalid(format!(
                        "the algorithm is zstd or lz4, not {other}"
                    )));
                }
            };
            let block_bytes = block_bytes.unwrap_or("32768").parse();
            let block_bytes = block_bytes
                .map_err(|_| Error::invalid("the block size is not a count of bytes"))?;
            let file_bytes =
                zfile::compress(Path::new(layer), Path::new(out), algorithm, block_bytes)?;
            Ok(Some(json!({ "path": out, "fileBytes": file_bytes })))
        }
        ["import", raw, out] => Ok(Some(json!(convert::import(
            Path::new(raw),
            Path::new(out)
        )?))),
        ["flatten", "--foreign", rest @ ..] => flatten(&Cache::with_foreign_files(), rest),
        ["flatten", rest @ ..] => flatten(&Cache::default(), rest),
        [front::keeper::COMMAND] => front::keeper::run().map(|()| None),
        ["probe"] => Ok(Some(front::probe())),
        _ => Err(Error::invalid(USAGE)),
    }
}

fn milliseconds(text: &str) -> Result<Duration> {
    let count = text.parse().map(Duration::from_millis);
    count.map_err(|_| Error::invalid(format!("{text} is not a count of milliseconds")))
}

fn flatten(cache: &Cache, args: &[&str]) -> Result<Option<Value>> {
    let Some((out, layers @ [_, ..])) = args.split_first() else {
        return Err(Error::invalid(USAGE));
    };
    let stack = cache.open(&Vec::from_iter(layers.iter().map(PathBuf::from)))?;
    let virtual_bytes = convert::flatten(&stack, Path::new(out))?;
    Ok(Some(json!({ "path": out, "virtualBytes": virtual_bytes })))
}

/// The value of each of `names`. Any other option, or one given twice, is refused.
fn options<'a, const N: usize>(args: &[&'a str], names: [&str; N]) -> Result<[Option<&'a str>; N]> {
    let mut values = [None; N];
    for pair in args.chunks(2) {
        match (names.iter().position(|name| *name == pair[0]), pair.get(1)) {
            (Some(at), Some(value)) if values[at].is_none() => values[at] = Some(*value),
            _ => return Err(Error::invalid(USAGE)),
        }
    }
    Ok(values)
}
