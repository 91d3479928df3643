//! Users and groups, read from the image's own files if it has any.

use crate::error::{Result, invalid};
use crate::files::read_small;
use std::path::{Path, PathBuf};

#[derive(Debug, PartialEq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// The primary group first.
    pub groups: Vec<u32>,
    pub home: PathBuf,
}

impl User {
    /// Expands a leading `~`, and takes any other relative path from `base`.
    pub fn resolve(&self, path: &str, base: &Path) -> PathBuf {
        let joined = match Path::new(path).strip_prefix("~") {
            Ok(rest) => self.home.join(rest),
            Err(_) => base.join(path),
        };
        joined.components().collect()
    }

    /// The identity's directory, else the home if it exists, else the root.
    pub fn default_cwd(&self, of_identity: Option<&str>) -> PathBuf {
        match of_identity {
            Some(cwd) => self.resolve(cwd, &self.home),
            None if self.home.is_dir() => self.home.clone(),
            None => "/".into(),
        }
    }
}

pub struct Accounts {
    passwd: String,
    group: String,
}

/// A line of either file: both start with a name, a password and a number.
struct Record<'a> {
    name: &'a str,
    id: u32,
    rest: &'a str,
}

/// The largest number means "no change" to the kernel, so it is nobody's id.
fn parse_id(text: &str) -> Option<u32> {
    let digits = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|&id| digits && id != u32::MAX)
}

fn records(text: &str) -> impl Iterator<Item = Record<'_>> {
    text.trim_start_matches('\u{feff}')
        .lines()
        .filter_map(|line| {
            let mut fields = line.trim().splitn(4, ':');
            let name = fields
                .next()
                .filter(|name| !name.is_empty() && !name.starts_with('#'))?;
            let id = parse_id(fields.nth(1)?)?;
            (!line.contains('\0')).then(|| Record {
                name,
                id,
                rest: fields.next().unwrap_or(""),
            })
        })
}

fn name_of(text: &str, id: u32) -> String {
    match records(text).find(|record| record.id == id) {
        Some(record) => record.name.into(),
        None if id == 0 => "root".into(),
        None => id.to_string(),
    }
}

fn builtin_id(name: &str) -> Option<u32> {
    if name == "root" {
        Some(0)
    } else {
        parse_id(name)
    }
}

impl Accounts {
    pub fn load() -> Self {
        // Root must work however broken these files are, if only to mend them.
        let read = |path| String::from_utf8_lossy(&read_small(path).unwrap_or_default()).into();
        Self {
            passwd: read("/etc/passwd"),
            group: read("/etc/group"),
        }
    }

    pub fn user_name(&self, uid: u32) -> String {
        name_of(&self.passwd, uid)
    }

    pub fn group_name(&self, gid: u32) -> String {
        name_of(&self.group, gid)
    }

    /// Resolves `USER[:GROUP]`, each a name or a number, as Docker does. A number needs no entry,
    /// and a user who is given a group has no other.
    pub fn user(&self, spec: &str) -> Result<User> {
        let (name, group) = spec.split_once(':').unwrap_or((spec, ""));
        let name = if name.is_empty() && !group.is_empty() {
            "0"
        } else {
            name
        };
        let mut user = self
            .listed_user(|record| record.name == name)
            .or_else(|| {
                let uid = builtin_id(name)?;
                self.listed_user(|record| record.id == uid).or_else(|| {
                    let home = if uid == 0 { "/root" } else { "/" }.into();
                    Some(User {
                        name: self.user_name(uid),
                        uid,
                        gid: 0,
                        groups: vec![],
                        home,
                    })
                })
            })
            .ok_or_else(|| invalid(format_args!("there is no user {name:?}")))?;
        if !group.is_empty() {
            let listed = records(&self.group).find(|record| record.name == group);
            user.gid = (listed.map(|record| record.id).or_else(|| builtin_id(group)))
                .ok_or_else(|| invalid(format_args!("there is no group {group:?}")))?;
        }
        let joined = records(&self.group).filter(|record| {
            group.is_empty()
                && record.id != user.gid
                && record
                    .rest
                    .split(',')
                    .any(|member| member.trim() == user.name)
        });
        user.groups = std::iter::once(user.gid)
            .chain(joined.map(|record| record.id))
            .collect();
        Ok(user)
    }

    /// The owner that `COPY --chown` means by `USER[:GROUP]`: a lone number is the group too.
    pub fn owner(&self, spec: &str) -> Result<(u32, u32)> {
        match parse_id(spec) {
            Some(id) => Ok((id, id)),
            None => self.user(spec).map(|user| (user.uid, user.gid)),
        }
    }

    fn listed_user(&self, wanted: impl Fn(&Record) -> bool) -> Option<User> {
        records(&self.passwd).filter(wanted).find_map(|record| {
            let mut fields = record.rest.split(':');
            let gid = parse_id(fields.next()?)?;
            let home = fields
                .nth(1)
                .filter(|home| home.starts_with('/'))
                .unwrap_or("/")
                .into();
            Some(User {
                name: record.name.into(),
                uid: record.id,
                gid,
                groups: vec![],
                home,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded::Seeded;

    const PASSWD: &str = "ada:x:1000:100:Ada:/home/ada:/bin/sh\n#bob:x:1:1::/:\nbad:x:2:-1::/:\n";
    const GROUP: &str = "users:x:100:ada\nsudo:x:27:eve,ada\nadamant:x:9:adam\n";

    fn accounts(passwd: &str, group: &str) -> Accounts {
        Accounts {
            passwd: passwd.into(),
            group: group.into(),
        }
    }

    #[test]
    fn resolves_names_numbers_and_groups() {
        let accounts = accounts(PASSWD, GROUP);
        let ada = accounts.user("ada").unwrap();
        assert_eq!(
            (ada.uid, ada.gid, &ada.groups[..]),
            (1000, 100, &[100, 27][..])
        );
        assert_eq!(accounts.user("1000").unwrap(), ada);
        assert_eq!(accounts.user("ada:sudo").unwrap().groups, [27]);
        assert_eq!(accounts.user("ada:").unwrap(), ada);
        assert_eq!(accounts.user(":sudo").unwrap().uid, 0);
        assert_eq!(accounts.owner("1000").unwrap(), (1000, 1000));
        assert_eq!(accounts.owner("ada").unwrap(), (1000, 100));
        assert_eq!(accounts.user("7:8").unwrap().groups, [8]);
        for unknown in ["", "bob", "#bob", "bad", "ada:wheel", "+1", "4294967295"] {
            assert!(accounts.user(unknown).is_err(), "{unknown}");
        }
    }

    #[test]
    fn reads_files_saved_on_windows() {
        let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let saved = accounts(&windows(PASSWD), &windows(GROUP));
        assert_eq!(
            saved.user("ada").unwrap(),
            accounts(PASSWD, GROUP).user("ada").unwrap()
        );
    }

    #[test]
    fn resolves_paths() {
        let ada = accounts(PASSWD, GROUP).user("ada").unwrap();
        for (path, full) in [
            ("~", "/home/ada"),
            ("~/a/", "/home/ada/a"),
            ("./~b", "/base/~b"),
        ] {
            assert_eq!(ada.resolve(path, Path::new("/base")).to_str(), Some(full));
        }
    }

    #[test]
    fn fuzzed_files_give_only_usable_users() {
        let mut random = Seeded(1);
        let mut found = 0;
        for _ in 0..20_000 {
            let mut text = || {
                String::from_utf8_lossy(&random.bytes(60, b"aa::::::0011/,\n\r#\0\xff"))
                    .into_owned()
            };
            let accounts = accounts(&text(), &text());
            assert!(accounts.user("root").is_ok_and(|root| root.uid == 0));
            if let Ok(user) = accounts.user("a") {
                found += 1;
                assert!(user.home.is_absolute() && !user.home.to_string_lossy().contains('\0'));
                assert_eq!(user.groups[0], user.gid);
            }
        }
        assert!(found > 0);
    }
}
