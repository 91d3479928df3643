//! The guest's links. Every guest has the same address, since each has a network to itself.

use crate::error::check;
use rustix::net::{AddressFamily, SocketType};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

const NIC: &str = "eth0";
const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);

struct Link {
    socket: OwnedFd,
    name: &'static str,
}

impl Link {
    fn open(name: &'static str) -> io::Result<Self> {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
        Ok(Self { socket, name })
    }

    fn set(&self, what: libc::Ioctl, fill: impl FnOnce(&mut libc::ifreq)) -> io::Result<()> {
        // SAFETY: all zeros is a valid `ifreq`.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        for (to, from) in request.ifr_name.iter_mut().zip(self.name.bytes()) {
            *to = from as _;
        }
        fill(&mut request);
        // SAFETY: each of our requests reads one `ifreq`, which outlives the call.
        check(unsafe { libc::ioctl(self.socket.as_raw_fd(), what, &request) }).map(drop)
    }

    fn set_up(&self, up: bool) -> io::Result<()> {
        let flags = if up { libc::IFF_UP } else { 0 };
        self.set(libc::SIOCSIFFLAGS, |it| it.ifr_ifru.ifru_flags = flags as _)
    }

    fn add_default_route(&self) -> io::Result<()> {
        // SAFETY: all zeros is a valid `rtentry`.
        let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
        route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
        route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
        route.rt_gateway = socket_address(GATEWAY);
        route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
        // SAFETY: the request reads one `rtentry`, whose only pointer is null.
        check(unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::SIOCADDRT, &route) }).map(drop)
    }
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // The port comes first.
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as _));
    let sa_family = libc::AF_INET as _;
    libc::sockaddr { sa_family, sa_data }
}

pub fn raise_loopback() -> io::Result<()> {
    Link::open("lo")?.set_up(true)
}

/// With the link down there is no route, so a program fails at once where it would wait.
pub fn set_connected(connected: bool) -> io::Result<()> {
    let link = Link::open(NIC)?;
    if !connected {
        return link.set_up(false);
    }
    // Nothing answers IPv6 out there, and an idle guest should send nothing.
    let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{NIC}/disable_ipv6"), "1");
    for (what, address) in [
        (libc::SIOCSIFADDR, ADDRESS),
        (libc::SIOCSIFNETMASK, NETMASK),
    ] {
        link.set(what, |it| it.ifr_ifru.ifru_addr = socket_address(address))?;
    }
    link.set_up(true)?;
    link.add_default_route()
}
