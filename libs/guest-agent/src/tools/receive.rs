//! Replaces a path with what `pack PATH --as file` gave in a guest that is not trusted.

use super::{path_and_options, root_view, unpack};
use crate::error::{Context, Result, invalid};
use crate::files::create_through_links;
use rustix::fs::{AtFlags, renameat, unlinkat};
use std::ffi::OsString;
use std::fs::{self, File};

/// The archive is unpacked under a root of its own, so that none of its links leads out of the path.
pub fn run(words: &[OsString]) -> Result<()> {
    let (path, [kind]) = path_and_options(words, ["--kind"])?;
    let destination = match kind.as_ref().and_then(|kind| kind.to_str()) {
        Some("file") => Some("/"),
        Some("folder") => Some("/file"),
        Some("none") => None,
        _ => return Err(invalid("--kind takes file, folder or none")),
    };
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(invalid("the root cannot be replaced"));
    };
    root_view::enter_for(parent)?;
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(&path).context(path.display())?,
        Ok(_) => fs::remove_file(&path).context(path.display())?,
        Err(_) => {}
    }
    let Some(destination) = destination else {
        return Ok(());
    };
    let jail = format!(".{}", crate::identity::random_uuid()?);
    create_through_links(&parent.join(&jail)).context(parent.display())?;
    let folder = File::open(parent).context(parent.display())?;
    rustix::process::chroot(parent.join(&jail)).context("chroot")?;
    std::env::set_current_dir("/").context("chroot")?;
    unpack::from_stdin(destination.into(), None, None)?;
    renameat(&folder, format!("{jail}/file"), &folder, name).context(path.display())?;
    unlinkat(&folder, &jail, AtFlags::REMOVEDIR).context("the archive holds more than one file")
}
