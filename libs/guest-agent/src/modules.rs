//! Kernel modules that load on demand. They stay compressed in memory, whatever the image holds,
//! and the kernel runs the agent's program as its `modprobe`.

use crate::error::{Code, Context, Result, invalid};
use crate::files::create_through_links;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_bind, mount_remount};
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

/// In the initramfs: the modules, and depmod's lists of them.
const PACKED: &str = "/on-demand";
const STORE: &str = "/dev/.offshoot/modules";
/// The kernel runs this, and so does iptables.
pub const HELPER: &str = "/dev/.offshoot/modprobe";
const USUAL_FOLDER: &str = "/lib/modules";
const MODULE_INIT_COMPRESSED_FILE: libc::c_int = 4;
/// Opening one of these loads its driver, which would otherwise have to make the node first.
const STATIC_NODES: [(&str, u32, u32); 2] = [
    ("/dev/loop-control", 237, 0o660),
    ("/dev/net/tun", 200, 0o666),
];
const MISC_MAJOR: u32 = 10;

/// Must come while the initramfs is still the root.
pub fn install() -> Result<()> {
    fs::create_dir_all(STORE).context(STORE)?;
    mount_bind(PACKED, STORE).context(PACKED)?;
    mount_remount(STORE, MountFlags::BIND | MountFlags::RDONLY, c"").context(STORE)?;
    symlink(crate::tools::PROGRAM, HELPER).context(HELPER)?;
    fs::write("/proc/sys/kernel/modprobe", HELPER).context("kernel.modprobe")?;
    fs::create_dir_all("/dev/net").context("/dev/net")?;
    for (path, minor, mode) in STATIC_NODES {
        let device = makedev(MISC_MAJOR, minor);
        mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), device).context(path)?;
        fs::set_permissions(path, Permissions::from_mode(mode)).context(path)?;
    }
    // FUSE is built in, and its node starts out as root's alone.
    fs::set_permissions("/dev/fuse", Permissions::from_mode(0o666)).context("/dev/fuse")
}

fn usual_place() -> PathBuf {
    Path::new(USUAL_FOLDER).join(&*rustix::system::uname().release().to_string_lossy())
}

/// Shows the modules where an image's own `modprobe` looks. Returns whether it did: an image
/// with no /lib has no such program. A mount would get in the way of `rm -r` and `chown -R`.
pub fn show() -> Result<bool> {
    if !Path::new("/lib").is_dir() {
        return Ok(false);
    }
    create_through_links(Path::new(USUAL_FOLDER)).context(USUAL_FOLDER)?;
    match symlink(STORE, usual_place()) {
        // The image has modules of its own for this very kernel.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(true),
        linked => linked.map(|()| true).context(USUAL_FOLDER),
    }
}

/// Undoes `show`.
pub fn hide() -> Result<()> {
    let place = usual_place();
    if place.read_link().is_ok_and(|to| to == Path::new(STORE)) {
        fs::remove_file(&place).context(place.display())?;
        // If it holds anything else, it is the image's own.
        let _ = fs::remove_dir(USUAL_FOLDER);
    }
    Ok(())
}

/// depmod's text files.
struct Lists {
    dependencies: String,
    aliases: String,
    soft_dependencies: String,
}

/// In a module's name, `-` and `_` are the same.
fn is_same(one: &str, other: &str) -> bool {
    let plain = |byte| if byte == b'-' { b'_' } else { byte };
    one.bytes().map(plain).eq(other.bytes().map(plain))
}

fn is_file_of(path: &str, name: &str) -> bool {
    let file = path.rsplit('/').next().unwrap_or(path);
    is_same(file.split('.').next().unwrap_or(file), name)
}

impl Lists {
    /// The dependency lines of the modules that a name or an alias stands for.
    fn matches<'a>(&'a self, wanted: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        // Only hardware has aliases with wildcards, and its drivers are loaded at boot.
        let aliased = self.aliases.lines().filter_map(move |line| {
            let (alias, name) = line.strip_prefix("alias ")?.split_once(' ')?;
            is_same(alias, wanted).then_some(name)
        });
        aliased.chain([wanted]).filter_map(|name| {
            let mut lines = self.dependencies.lines().filter_map(|l| l.split_once(':'));
            lines.find(|(file, _)| is_file_of(file, name))
        })
    }

    /// The files to load for a name or an alias, in order. Some may come twice.
    fn files<'a>(&'a self, wanted: &'a str) -> Vec<&'a str> {
        (self.matches(wanted))
            .flat_map(|(file, needed)| needed.split_whitespace().rev().chain([file]))
            .collect()
    }

    /// Names that the module in this file can use, and can do without.
    fn wanted_before<'a>(&'a self, file: &'a str) -> impl Iterator<Item = &'a str> {
        let lines = self.soft_dependencies.lines();
        lines
            .filter_map(|line| line.strip_prefix("softdep ")?.split_once(" pre: "))
            .filter(move |(module, _)| is_file_of(file, module))
            .flat_map(|(_, names)| names.split(' ').take_while(|&word| word != "post:"))
    }
}

/// The `modprobe` tool: loads each named module, after those that it needs.
pub fn probe(words: &[OsString]) -> Result<()> {
    let names: Vec<_> = words
        .iter()
        .filter(|&word| word != "--" && word != "-q")
        .collect();
    if names.is_empty() {
        return Err(invalid("a module's name is missing"));
    }
    let read = |list| fs::read_to_string(format!("{STORE}/modules.{list}")).context(STORE);
    let lists = Lists {
        dependencies: read("dep")?,
        aliases: read("alias")?,
        soft_dependencies: read("softdep")?,
    };
    for name in names.into_iter().map(|name| name.to_string_lossy()) {
        let files = lists.files(&name);
        if files.is_empty() && !read("builtin")?.lines().any(|f| is_file_of(f, &name)) {
            return Err(Code::NotFound.because(format_args!("this kernel has no module {name:?}")));
        }
        for file in files {
            for optional in lists.wanted_before(file).flat_map(|name| lists.files(name)) {
                // It may be for another kind of CPU.
                let _ = load(optional);
            }
            load(file)?;
        }
    }
    Ok(())
}

fn load(file: &str) -> Result<()> {
    // The kernel would unpack and verify it before noticing that it is there.
    let name = file.split('.').next().unwrap_or(file).replace('-', "_");
    if fs::read(format!("/sys/module/{name}/initstate")).is_ok_and(|state| state == b"live\n") {
        return Ok(());
    }
    let module = File::open(Path::new(STORE).join(file)).context(file)?;
    let flags = match file.ends_with(".ko") {
        true => 0,
        false => MODULE_INIT_COMPRESSED_FILE,
    };
    match rustix::system::finit_module(&module, c"", flags) {
        Err(Errno::EXIST) => Ok(()),
        loaded => loaded.context(format_args!("loading {file}")),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn orders_what_a_name_or_an_alias_needs() {
        let lists = super::Lists {
            dependencies: "a-b.ko.xz: c.ko.xz d.ko.xz\nc.ko.xz: d.ko.xz\nd.ko.xz:\ne.ko.xz:\n"
                .into(),
            aliases: "# Aliases\nalias fs-x c\n".into(),
            soft_dependencies: "softdep a_b pre: e builtin post: c\n".into(),
        };
        let files = |name| lists.files(name).join(" ").replace(".ko.xz", "");
        assert_eq!(files("a_b"), "d c a-b");
        assert!(lists.wanted_before("a-b.ko.xz").eq(["e", "builtin"]));
        assert_eq!(files("fs_x"), "d c");
        assert_eq!(files("a"), "");
    }
}
