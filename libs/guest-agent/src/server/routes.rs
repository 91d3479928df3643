//! Which code serves each operation.

use crate::command::Commands;
use crate::error::{Result, invalid};
use crate::guest::Guest;
use crate::identity::{Hello, Identity};
use crate::step::{Reply, Step};
use crate::tunnel::Tunnels;
use crate::watch::Watches;
use crate::{activity, files, grading, trim, usage, volumes};
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub struct Routes {
    pub guest: &'static Guest,
    pub identity: Identity,
    pub commands: Commands,
    pub tunnels: Tunnels,
    pub watches: Watches,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Nothing {}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ById {
    id: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ByName {
    name: String,
}

fn parse<T: DeserializeOwned>(params: &str) -> Result<T> {
    serde_json::from_str(params).map_err(|error| invalid(format_args!("parameters: {error}")))
}

impl Routes {
    pub fn route(&mut self, op: &str, params: &str, payload: Vec<u8>) -> Result<Step> {
        let takes_payload = op == "command.start" || op.ends_with(".write");
        if !takes_payload && !payload.is_empty() {
            return Err(invalid(format_args!("{op} takes no payload")));
        }
        let done = |()| Step::Done(Reply::empty());
        let nothing = || parse::<Nothing>(params);
        let id = || parse::<ById>(params).map(|params| params.id);
        match op {
            "hello" => {
                let hello: Hello = parse(params)?;
                if hello.stop_processes {
                    self.commands.kill_all();
                }
                self.identity.hello(hello).map(Step::Done)
            }
            "freeze" => nothing()
                .and_then(|_| self.identity.freeze())
                .map(Step::Done),
            "ping" => nothing().map(|_| done(())),
            "sync" => nothing().map(|_| Step::Files(Box::new(files::sync))),
            "usage" => nothing().and_then(|_| usage::usage()).map(Step::Done),
            "activity" => {
                let running = self.commands.cgroups();
                self.on_files(params, |guest, Nothing {}| {
                    activity::activity(guest, running)
                })
            }
            "trim" => self.on_files(params, |_, wanted| trim::trim(wanted)),
            "grade.begin" => self.on_files(params, grading::begin),
            "grade.seal" => self.on_files(params, |guest, Nothing {}| grading::seal(guest)),
            "grade.reward" => self.on_files(params, |guest, Nothing {}| grading::reward(guest)),
            "volume.mount" => self.on_files(params, volumes::mount),
            "volume.sync" => self.on_files(params, volumes::sync),

            "command.start" => self.commands.start(parse(params)?, payload),
            "command.read" => self.commands.read(parse(params)?),
            "command.write" => self.commands.write(parse(params)?, payload),
            "command.signal" => self.commands.signal(parse(params)?).map(done),
            "command.resize" => self.commands.resize(parse(params)?).map(done),
            "command.list" => nothing().and_then(|_| self.commands.list()),
            "shell.list" => nothing().map(|_| Step::Done(self.commands.list_shells())),
            "shell.close" => self
                .commands
                .close_shell(&parse::<ByName>(params)?.name)
                .map(done),

            "file.stat" => self.on_files(params, files::stat),
            "file.list" => self.on_files(params, files::list),
            "file.read" => self.on_files(params, files::read),
            "file.write" => self.on_files(params, move |guest, p| files::write(guest, p, &payload)),
            "file.mkdir" => self.on_files(params, files::mkdir),
            "file.move" => self.on_files(params, files::rename),
            "file.remove" => self.on_files(params, files::remove),
            "file.symlink" => self.on_files(params, files::symlink),
            "file.change" => self.on_files(params, files::change),
            "file.xattrs" => self.on_files(params, files::xattrs),
            "file.usage" => self.on_files(params, files::usage),

            "watch.start" => self.watches.start(parse(params)?),
            "watch.read" => self.watches.read(parse(params)?),
            "watch.stop" => id().map(|id| self.watches.stop(&id)).map(done),

            "tunnel.open" => self.tunnels.open(parse(params)?),
            "tunnel.write" => self.tunnels.write(parse(params)?, payload),
            "tunnel.read" => self.tunnels.read(parse(params)?),
            "tunnel.close" => id().map(|id| self.tunnels.close(&id)).map(done),

            _ => Err(invalid(format_args!("this agent has no operation {op:?}"))),
        }
    }

    fn on_files<P: DeserializeOwned + Send + 'static>(
        &self,
        params: &str,
        operation: impl FnOnce(&Guest, P) -> Result<Reply> + Send + 'static,
    ) -> Result<Step> {
        let (guest, params) = (self.guest, parse(params)?);
        Ok(Step::Files(Box::new(move || operation(guest, params))))
    }
}
