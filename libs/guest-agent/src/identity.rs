//! `hello` and `freeze`: the two ends of a capture. Neither touches the disk.

use crate::error::{Context, Result, check, invalid};
use crate::files::ensure_file;
use crate::guest::{Defaults, Guest};
use crate::step::Reply;
use crate::wake::lock;
use crate::{command, hex, log, network};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::{ClockId, Timespec, clock_settime};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

const PROTOCOL: u32 = 6;
const BOOT_ID_PATH: &str = "/proc/sys/kernel/random/boot_id";
const STORE: &str = "/dev/.offshoot";
const MAX_ENTROPY_BYTES: usize = 512;
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Hello {
    time_ns: String,
    identity: Option<Given>,
    /// Whether the NIC leads anywhere.
    connected: Option<bool>,
    /// Its programs are killed before any of them can run.
    #[serde(default)]
    pub stop_processes: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Given {
    sandbox_id: String,
    hostname: String,
    machine_id: String,
    entropy_hex: String,
    env: BTreeMap<String, String>,
    user: Option<String>,
    cwd: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Greeting<'a> {
    protocol: u32,
    boot_id: &'a str,
}

impl Given {
    /// Returns the entropy.
    fn check(&self) -> Result<Vec<u8>> {
        let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        if !(1..=64).contains(&self.hostname.len()) || !self.hostname.bytes().all(fits) {
            return Err(invalid(
                "hostname takes 1 to 64 letters, digits, '-', '.' and '_'",
            ));
        }
        if hex::decode(&self.machine_id).is_none_or(|id| id.len() != 16) {
            return Err(invalid("machineId takes 32 hexadecimal digits"));
        }
        command::check_env(&self.env)?;
        hex::decode(&self.entropy_hex)
            .filter(|bytes| (16..=MAX_ENTROPY_BYTES).contains(&bytes.len()))
            .ok_or_else(|| invalid("entropyHex takes 16 to 512 bytes in hexadecimal"))
    }
}

/// A file in memory, which may be mounted over one of the image's.
struct Overlay(File);

impl Overlay {
    fn create(path: &str, mode: u32) -> Result<Self> {
        let mut options = File::options();
        options.write(true).create_new(true).mode(mode);
        options.open(path).context(path).map(Self)
    }

    fn mount(name: &str, target: &str, mode: u32) -> Result<Self> {
        let source = format!("{STORE}/{name}");
        let overlay = Self::create(&source, mode)?;
        // Usually the target exists. If it cannot be made, the mount says so.
        let _ = ensure_file(Path::new(target));
        if let Err(error) = rustix::mount::mount_bind(&source, target).context(target) {
            log(format_args!(
                "the identity will not show in {}",
                error.message
            ));
        }
        Ok(overlay)
    }

    fn set(&self, line: &str) {
        let text = format!("{line}\n");
        let written = self.0.write_all_at(text.as_bytes(), 0);
        // Only root in the guest can make this fail, which is no reason to keep it frozen.
        if let Err(error) = written.and_then(|()| self.0.set_len(text.len() as u64)) {
            log(format_args!("writing the identity: {error}"));
        }
    }
}

pub struct Identity {
    guest: &'static Guest,
    random: File,
    hostname_file: Overlay,
    machine_id_file: Overlay,
    boot_id_file: Overlay,
    /// For programs that were started before the snapshot, and so never got these variables.
    env_file: Overlay,
    connected: bool,
    sandbox_id: Option<String>,
    boot_id: String,
}

impl Identity {
    pub fn new(guest: &'static Guest) -> Result<Self> {
        let boot_id = fs::read_to_string(BOOT_ID_PATH)
            .context(BOOT_ID_PATH)?
            .trim()
            .to_owned();
        fs::create_dir_all(STORE).context(STORE)?;
        let identity = Self {
            guest,
            random: File::open("/dev/urandom").context("/dev/urandom")?,
            hostname_file: Overlay::mount("hostname", "/etc/hostname", 0o644)?,
            machine_id_file: Overlay::mount("machine-id", "/etc/machine-id", 0o444)?,
            boot_id_file: Overlay::mount("boot_id", BOOT_ID_PATH, 0o444)?,
            env_file: Overlay::create(&format!("{STORE}/env.json"), 0o600)?,
            connected: false,
            sandbox_id: None,
            boot_id,
        };
        Overlay::mount("resolv.conf", "/etc/resolv.conf", 0o644)?
            .set(&format!("nameserver {}", network::GATEWAY));
        identity.set_names("localhost", &identity.boot_id.replace('-', ""))?;
        identity.boot_id_file.set(&identity.boot_id);
        Ok(identity)
    }

    pub fn freeze(&self) -> Result<Reply> {
        self.guest.frozen.store(true, SeqCst);
        self.guest.cgroup.freeze().map(|()| Reply::empty())
    }

    /// A refused hello changes nothing, and leaves user processes frozen.
    pub fn hello(&mut self, hello: Hello) -> Result<Reply> {
        let time_ns: u64 = hello
            .time_ns
            .parse()
            .map_err(|_| invalid("timeNs is not a number"))?;
        let entropy = hello.identity.as_ref().map(Given::check).transpose()?;
        let (seconds, nanoseconds) = (time_ns / 1_000_000_000, time_ns % 1_000_000_000);
        let now = Timespec {
            tv_sec: seconds as _,
            tv_nsec: nanoseconds as _,
        };
        clock_settime(ClockId::Realtime, now).context("setting the clock")?;
        if let Some((given, entropy)) = hello.identity.zip(entropy) {
            self.reseed(&entropy).context("reseeding")?;
            self.adopt(given)?;
        }
        if let Some(connected) = hello.connected.filter(|now| *now != self.connected) {
            self.connected = connected;
            // Only root in the guest can make this fail, which is no reason to keep it frozen.
            if let Err(error) = network::set_connected(connected) {
                log(format_args!("setting up the network: {error}"));
            }
        }
        self.guest.cgroup.thaw()?;
        self.guest.frozen.store(false, SeqCst);
        Ok(Reply::new(Greeting {
            protocol: PROTOCOL,
            boot_id: &self.boot_id,
        }))
    }

    fn reseed(&self, entropy: &[u8]) -> std::io::Result<()> {
        #[repr(C)]
        struct PoolInfo {
            bits: libc::c_int,
            length: libc::c_int,
            bytes: [u8; MAX_ENTROPY_BYTES],
        }
        let length = entropy.len() as libc::c_int;
        let mut info = PoolInfo {
            bits: length * 8,
            length,
            bytes: [0; MAX_ENTROPY_BYTES],
        };
        info.bytes[..entropy.len()].copy_from_slice(entropy);
        // SAFETY: the kernel reads the two integers and `length` bytes, all inside `info`.
        check(unsafe { libc::ioctl(self.random.as_raw_fd(), RNDADDENTROPY, &info) })?;
        // SAFETY: this request takes no argument.
        match check(unsafe { libc::ioctl(self.random.as_raw_fd(), RNDRESEEDCRNG, 0) }) {
            // The generator is still collecting its first seed, which these bytes are part of.
            Err(error) if error.raw_os_error() == Some(libc::ENODATA) => Ok(()),
            result => result.map(drop),
        }
    }

    fn set_names(&self, hostname: &str, machine_id: &str) -> Result<()> {
        rustix::system::sethostname(hostname.as_bytes()).context("setting the hostname")?;
        self.hostname_file.set(hostname);
        self.machine_id_file.set(machine_id);
        self.guest
            .furnishings
            .announce(hostname, self.guest.defaults());
        Ok(())
    }

    fn adopt(&mut self, given: Given) -> Result<()> {
        let Given { env, user, cwd, .. } = given;
        self.env_file.set(&serde_json::json!(env).to_string());
        *lock(&self.guest.defaults) = Arc::new(Defaults { env, user, cwd });
        self.set_names(&given.hostname, &given.machine_id)?;
        // A resumed sandbox, or a resent hello, keeps its boot id.
        if self.sandbox_id.as_ref() != Some(&given.sandbox_id) {
            self.boot_id = random_uuid()?;
            self.boot_id_file.set(&self.boot_id);
            self.sandbox_id = Some(given.sandbox_id);
        }
        Ok(())
    }
}

pub fn random_uuid() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::INSECURE).context("getrandom")?;
    bytes[6] = bytes[6] & 0x0f | 0x40;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    Ok([0..4, 4..6, 6..8, 8..10, 10..16]
        .map(|part| hex::encode(&bytes[part]))
        .join("-"))
}
