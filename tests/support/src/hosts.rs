//! Hosts that are network namespaces, joined by veth pairs to one bridge, with faults to order.
//!
//! They need the component `network-tools`. Make them inside [`in_loopback_namespace`](crate::in_loopback_namespace):
//! the bridge then lives there too, and everything ends with the test.

use crate::{Process, loopback_only, run};
use std::{
    fs::File,
    net::{Ipv4Addr, Ipv6Addr},
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::Command,
    time::Duration,
};

pub struct Hosts {
    /// A sleeping process in each namespace, which keeps it in being.
    holders: Vec<Process>,
    /// What delays links.
    relays: Vec<Process>,
    folder: tempfile::TempDir,
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")]);
    command
}

impl Hosts {
    /// Each has `lo`, and `eth0` with [`ipv4`](Self::ipv4) and [`ipv6`](Self::ipv6). All have the same name.
    pub fn new(count: usize) -> Self {
        assert!(crate::namespace::is_inside(), "hosts must be made in a namespace of the test's own");
        let holder = |_| Process::spawn(loopback_only(Command::new("sleep").arg("infinity")));
        let hosts = Self {
            holders: (0..count).map(holder).collect(),
            relays: Vec::new(),
            folder: tempfile::tempdir().unwrap(),
        };
        run(&mut shell("ip link add switch up type bridge")).success();
        for (host, holder) in hosts.holders.iter().enumerate() {
            let (pid, ipv4, ipv6) = (holder.id(), Self::ipv4(host), Self::ipv6(host));
            run(&mut shell(&format!(
                "ip link add port{host} up master switch type veth peer name eth0 netns {pid}"
            )))
            .success();
            hosts.run(host, &format!("ip addr add {ipv4}/24 dev eth0; ip addr add {ipv6}/64 dev eth0 nodad; ip link set eth0 up"));
        }
        // The kernel takes up to a second to notice a carrier.
        (0..count).for_each(|host| {
            _ = hosts.run(host, "until ip link show eth0 | grep -q 'state UP'; do sleep 0.02; done")
        });
        hosts
    }

    pub fn ipv4(host: usize) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, host as u8 + 1)
    }

    pub fn ipv6(host: usize) -> Ipv6Addr {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host as u16 + 1)
    }

    /// The file that stands for a host's namespace, as `nsenter --net` takes it.
    pub fn namespace(&self, host: usize) -> String {
        format!("/proc/{}/ns/net", self.holders[host].id())
    }

    /// A folder that all hosts see, and that ends with them.
    pub fn folder(&self) -> &std::path::Path {
        self.folder.path()
    }

    /// Makes a command start on a host. As a rank it meets the others on host 0, with a job key that keeps
    /// it from making a key file in the real home folder.
    pub fn enter<'a>(&self, host: usize, command: &'a mut Command) -> &'a mut Command {
        if command.get_envs().all(|(name, _)| name != "CCL_JOB_KEY") {
            command.env("CCL_JOB_KEY", "test");
        }
        let namespace = File::open(self.namespace(host)).unwrap();
        let enter = move || {
            // SAFETY: this changes only the calling process's network namespace.
            crate::namespace::check(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) })
        };
        // SAFETY: the closure makes one system call.
        unsafe { command.env("MASTER_ADDR", Self::ipv4(0).to_string()).pre_exec(enter) }
    }

    /// Moves the calling thread, and those that it starts, to a host.
    pub fn enter_thread(&self, host: usize) {
        let namespace = File::open(self.namespace(host)).unwrap();
        // SAFETY: this changes only the calling thread's network namespace.
        crate::namespace::check(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) }).unwrap();
    }

    /// Like [`enter`](Self::enter), and /sys then shows the host's own interfaces.
    pub fn enter_with_sysfs<'a>(&self, host: usize, command: &'a mut Command) -> &'a mut Command {
        use crate::namespace::check;
        // SAFETY: these change only the calling process's mounts, and the strings end in zeros.
        let mount = || unsafe {
            let none = std::ptr::null();
            check(libc::unshare(libc::CLONE_NEWNS))?;
            check(libc::mount(none, c"/".as_ptr(), none, libc::MS_REC | libc::MS_PRIVATE, none.cast()))?;
            check(libc::mount(c"sysfs".as_ptr(), c"/sys".as_ptr(), c"sysfs".as_ptr(), 0, none.cast()))
        };
        // SAFETY: the closure only makes system calls.
        unsafe { self.enter(host, command).pre_exec(mount) }
    }

    /// Gives every host an `eth1` on a second switch, with the address that `ipv4` gives for it in a /24.
    pub fn add_network(&self, ipv4: impl Fn(usize) -> Ipv4Addr) {
        run(&mut shell("ip link add second up type bridge")).success();
        for (host, holder) in self.holders.iter().enumerate() {
            let pid = holder.id();
            run(&mut shell(&format!(
                "ip link add extra{host} up master second type veth peer name eth1 netns {pid}"
            )))
            .success();
            self.run(host, &format!("ip addr add {}/24 dev eth1; ip link set eth1 up", ipv4(host)));
        }
        for host in 0..self.holders.len() {
            self.run(host, "until ip link show eth1 | grep -q 'state UP'; do sleep 0.02; done");
        }
    }

    /// Runs a shell script on a host, and gives what it printed.
    #[track_caller]
    pub fn run(&self, host: usize, script: &str) -> String {
        run(self.enter(host, &mut shell(script))).success().stdout
    }

    /// Runs a shell script where the switch is, whose port to a host is `port` and the host's number.
    #[track_caller]
    pub fn run_on_switch(&self, script: &str) {
        run(&mut shell(script)).success();
    }

    /// Adds an nftables rule for what arrives at a host, such as `tcp dport 80 drop`.
    pub fn filter(&self, host: usize, rule: &str) {
        let chain = "add chain inet faults input { type filter hook input priority 0; }";
        self.run(
            host,
            &format!("nft 'add table inet faults; {chain}; add rule inet faults input iifname eth0 {rule}'"),
        );
    }

    /// Drops this share of the packets that arrive at a host.
    pub fn lose(&self, host: usize, percent: u32) {
        self.filter(host, &format!("numgen random mod 100 < {percent} drop"));
    }

    /// Resets each present connection of a host once it brings a large packet. Later connections are left alone.
    ///
    /// Every such packet is answered, since TCP ignores a reset that data in the other direction has overtaken.
    pub fn reset_busy_connections(&self, host: usize) {
        for connection in self.run(host, "ss --no-header --tcp --numeric state established").lines() {
            let ports: Vec<_> =
                connection.split_whitespace().filter_map(|end| end.rsplit_once(':')).collect();
            let [(_, near), (_, far)] = ports[..] else { panic!("not a connection: {connection}") };
            let large_packet = format!("tcp dport {near} tcp sport {far} meta length > 1200");
            self.filter(host, &format!("{large_packet} reject with tcp reset"));
        }
    }

    /// Takes a host off the network. Neither side is told.
    pub fn cut(&self, host: usize) {
        run(&mut shell(&format!("ip link set port{host} nomaster"))).success();
    }

    /// Undoes [`cut`](Self::cut).
    pub fn reconnect(&self, host: usize) {
        run(&mut shell(&format!("ip link set port{host} master switch"))).success();
    }

    /// Sets the MTU of a host's port on the switch, which then drops larger packets and tells nobody.
    pub fn limit_packets(&self, host: usize, bytes: usize) {
        // Packets that the kernel has yet to cut into segments pass a veth pair whatever their size.
        (0..self.holders.len()).for_each(|host| _ = self.run(host, "ip link set eth0 gso_max_segs 1"));
        run(&mut shell(&format!("ip link set port{host} mtu {bytes}"))).success();
    }

    /// Delays a host's link by this much in each direction.
    pub fn delay(&mut self, host: usize, delay: Duration) {
        let (hub, milliseconds) = (self.folder.path().join(host.to_string()), delay.as_secs_f64() * 1e3);
        let hub = hub.display();
        run(&mut shell(&format!(
            "type vde_switch wirefilter >&2
             ip link add detour{host} up type bridge; ip tuntap add near{host} mode tap; ip tuntap add far{host} mode tap
             ip link set port{host} master detour{host}
             ip link set near{host} up master detour{host}; ip link set far{host} up master switch"
        )))
        .success();
        let scripts = [
            format!("sleep infinity | vde_switch --hub --tap near{host} --sock {hub}"),
            format!(
                "until test -S {hub}/ctl; do sleep 0.02; done; sleep infinity | wirefilter -v {hub}:tap://far{host} -d {milliseconds}"
            ),
        ];
        self.relays.extend(scripts.map(|script| Process::spawn(&mut shell(&script))));
        let ready = format!(
            "for end in near far; do until bridge link show dev ${{end}}{host} | grep -q forwarding; do sleep 0.02; done; done"
        );
        run(&mut shell(&ready)).success();
    }

    /// The bytes that a host has sent and received, on `lo` too and with packet headers, and the TCP connections
    /// that it has made and accepted.
    pub fn tcp_use(&self, host: usize) -> [usize; 2] {
        let numbers = |file: &str, label: &str| -> Vec<usize> {
            let table =
                std::fs::read_to_string(format!("/proc/{}/net/{file}", self.holders[host].id())).unwrap();
            let line = table.rsplit_once(label).unwrap().1.lines().next().unwrap();
            line.split_whitespace().map(|number| number.parse().unwrap_or(0)).collect()
        };
        let (link, loopback, tcp) = (numbers("dev", "eth0:"), numbers("dev", "lo:"), numbers("snmp", "Tcp:"));
        let [attempted, accepted, failed] = tcp[4..7] else { unreachable!() };
        [link[0] + link[8] + loopback[0], attempted - failed + accepted]
    }

    /// The bytes that a host has sent to the others, packet headers included.
    pub fn bytes_sent(&self, host: usize) -> u64 {
        let table = std::fs::read_to_string(format!("/proc/{}/net/dev", self.holders[host].id())).unwrap();
        let counters = table.split_once("eth0:").unwrap().1;
        counters.split_whitespace().nth(8).unwrap().parse().unwrap()
    }
}
