//! The socket's messages: one JSON object a line, each way.

use crate::capture::Marks;
use crate::error::{Error, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use std::path::PathBuf;

pub const VERSION: u64 = 1;
/// Rises with each addition, since an owner may adopt a blockd that is older than itself.
pub const REVISION: u64 = 2;

#[derive(Debug, Deserialize)]
#[serde(tag = "op", content = "args", deny_unknown_fields)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Request {
    Own {},
    Ping {},
    List {},
    OpenVacant {
        memory: bool,
        size_bytes: u64,
    },
    OpenDisk {
        layers: Vec<PathBuf>,
        top: PathBuf,
        size_bytes: u64,
        into: Option<String>,
    },
    OpenMemory {
        layers: Vec<PathBuf>,
        size_bytes: u64,
        into: Option<String>,
    },
    Close {
        id: String,
    },
    Flush {
        id: String,
    },
    Seal {
        id: String,
        next_top: PathBuf,
    },
    Finish {
        path: PathBuf,
    },
    Sync {
        paths: Vec<PathBuf>,
    },
    Uncache {
        paths: Vec<PathBuf>,
    },
    Rebase {
        id: String,
        replace: Vec<PathBuf>,
        with: PathBuf,
    },
    Compact {
        layers: Vec<PathBuf>,
        out: PathBuf,
        bottom: bool,
    },
    CaptureProcess {
        pid: i32,
        mapped_path: PathBuf,
        #[serde(default)]
        marks: Marks,
        size_bytes: u64,
        base: Vec<PathBuf>,
        out: PathBuf,
    },
    CaptureFile {
        path: PathBuf,
        size_bytes: u64,
        base: Vec<PathBuf>,
        out: PathBuf,
    },
    Recover {
        path: PathBuf,
    },
    Attach {
        id: String,
        pid: i32,
        path: PathBuf,
        uid: u32,
    },
    Prefetch {
        id: String,
        ranges: Vec<(u64, u64)>,
    },
    ServedRanges {
        id: String,
    },
    Locate {
        layers: Vec<PathBuf>,
        ranges: Vec<(u64, u64)>,
    },
    Inspect {
        layers: Vec<PathBuf>,
    },
    Read {
        layers: Vec<PathBuf>,
        offset: u64,
        length: u64,
    },
    Stats {
        id: Option<String>,
    },
}

/// Gives a line's request, and its id, which is null if not even that can be read.
pub fn parse(line: &[u8]) -> (Value, Result<Request>) {
    let malformed = |cause| Error::invalid(format!("malformed request: {cause}"));
    let mut fields: serde_json::Map<String, Value> = match serde_json::from_slice(line) {
        Ok(fields) => fields,
        Err(cause) => return (Value::Null, Err(malformed(cause))),
    };
    let id = fields.remove("id").unwrap_or_default();
    let request = if !id.is_u64() {
        Err(Error::invalid("a request needs a whole number as its id"))
    } else if fields.remove("version") != Some(VERSION.into()) {
        Err(Error::invalid(format!(
            "this blockd speaks protocol version {VERSION}"
        )))
    } else {
        serde_json::from_value(fields.into()).map_err(malformed)
    };
    (id, request)
}

/// A reply, with its line's end.
pub fn reply(id: Value, outcome: Result<Value>) -> String {
    let reply = match outcome {
        Ok(result) => json!({ "id": id, "result": result }),
        Err(error) => json!({ "id": id, "error": error }),
    };
    format!("{reply}\n")
}
