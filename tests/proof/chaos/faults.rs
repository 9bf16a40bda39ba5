//! Deals out faults, a dozen a second. Those that last overlap with the next ones.

use std::collections::{BTreeMap, VecDeque};
use std::net::Shutdown;
use std::time::{Duration, Instant};
use std::{fs, thread};

use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::history::Reach;
use super::scene::{LEASE, Scene};
use crate::observer::Observer;
use crate::support::link::{self, Admission};
use crate::support::{Cluster, Link, Login, PATIENCE, Pgpin, Process};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillClient,
    FreezeClient,
    KillBackend,
    FreezeBackend,
    /// A lock's owner is frozen, and its backend is killed meanwhile.
    Depose,
    /// One flow to the server passes nothing any more, and neither end is told.
    ForgetFlow,
    CloseFlow,
    /// The next COMMIT reaches the server, and then its flow is forgotten.
    LoseCommitReply,
    /// All of an instance's flows are forgotten, and for a while new ones go nowhere.
    Partition,
    /// All of an instance's flows are held up, and then go on.
    StallLink,
    /// These two strike all the processes of an instance.
    KillPgpin,
    FreezePgpin,
    /// A takeover, which excuses no loss at all.
    UpgradePgpin,
    RestartPostgres,
    CrashPostgres,
}

const WEIGHTS: [(Fault, usize); 15] = [
    (Fault::KillClient, 360),
    (Fault::FreezeClient, 160),
    (Fault::KillBackend, 140),
    (Fault::FreezeBackend, 50),
    (Fault::Depose, 40),
    (Fault::ForgetFlow, 100),
    (Fault::CloseFlow, 100),
    (Fault::LoseCommitReply, 30),
    (Fault::Partition, 4),
    (Fault::StallLink, 4),
    (Fault::KillPgpin, 5),
    (Fault::FreezePgpin, 5),
    (Fault::UpgradePgpin, 40),
    (Fault::RestartPostgres, 1),
    (Fault::CrashPostgres, 1),
];

#[derive(Clone, Copy, PartialEq)]
enum Remedy {
    ThawBackend(i32),
    ThawPgpin(usize),
    MendLink(usize),
}

pub struct Saboteur<'a> {
    scene: &'a Scene,
    cluster: &'a mut Cluster,
    links: &'a [Link; 2],
    instances: &'a mut [Pgpin; 2],
    /// Of each instance, the processes that have been replaced.
    elders: [Vec<Process>; 2],
    observer: Observer,
    random: Rng,
    remedies: Vec<(Instant, Remedy)>,
}

impl<'a> Saboteur<'a> {
    pub fn new(
        scene: &'a Scene,
        cluster: &'a mut Cluster,
        links: &'a [Link; 2],
        instances: &'a mut [Pgpin; 2],
        observer: &Login,
        random: Rng,
    ) -> Self {
        Self {
            scene,
            cluster,
            links,
            instances,
            elders: Default::default(),
            observer: Observer::new(observer),
            random,
            remedies: Vec::new(),
        }
    }

    /// Returns how many of each kind found a victim. Even a short run draws every kind.
    pub fn deal(&mut self, count: u64) -> BTreeMap<Fault, u64> {
        let weighted: Vec<_> = WEIGHTS.iter().flat_map(|(fault, weight)| vec![*fault; *weight]).collect();
        let drawn = std::iter::repeat_with(|| *self.random.choice(&weighted).unwrap());
        let mut deck: Vec<_> = WEIGHTS.map(|(fault, _)| fault).into_iter().chain(drawn).take(count as usize).collect();
        self.random.shuffle(&mut deck);
        let mut dealt = BTreeMap::new();
        let (mut deck, mut last_hit) = (VecDeque::from(deck), Instant::now());
        while let Some(fault) = deck.pop_front() {
            thread::sleep(Duration::from_millis(self.random.u64(..140)));
            self.remedy(|due, _| due <= Instant::now());
            if self.strike(fault).is_some() {
                *dealt.entry(fault).or_default() += 1;
                last_hit = Instant::now();
            } else {
                assert!(last_hit.elapsed() < PATIENCE * 2, "no victim:\n{}", self.scene.lock().history.summary());
                deck.insert(deck.len().min(20), fault);
            }
        }
        self.remedy(|_, _| true);
        dealt
    }

    /// The processes that have been replaced, and may still have clients.
    pub fn take_elders(&mut self) -> Vec<Process> {
        std::mem::take(&mut self.elders).into_iter().flatten().collect()
    }

    /// `None` if there is nothing to strike just now.
    fn strike(&mut self, fault: Fault) -> Option<()> {
        let instance = self.random.usize(..2);
        match fault {
            Fault::KillClient => {
                let seat = self.client()?;
                self.scene.lock().seats[seat].socket.as_ref()?.shutdown(Shutdown::Both).ok()?;
            }
            Fault::FreezeClient => {
                let seat = self.client()?;
                self.scene.lock().seats[seat].pause = self.a_while();
            }
            Fault::KillBackend => {
                let (pid, _) = self.backend()?;
                self.kill_backend(pid);
            }
            Fault::FreezeBackend => {
                let (pid, _) = self.backend()?;
                self.later(Remedy::ThawBackend(pid))?;
                self.scene.lock().frozen_backends.push(pid);
                self.signal_backend(pid, Signal::SIGSTOP);
            }
            Fault::Depose => {
                let (seat, pid) = self.owner()?;
                self.scene.lock().seats[seat].pause = self.a_while();
                self.kill_backend(pid);
            }
            Fault::ForgetFlow => {
                let (pid, port) = self.backend()?;
                self.links.iter().for_each(|link| link.break_flow(port, link::Fault::Forget));
                self.scene.lock().doom(|tenure| tenure.pid == Some(pid));
                self.scene.lock().new_leases.push(Reach::Backend(pid));
            }
            Fault::CloseFlow => {
                let (pid, port) = self.backend()?;
                self.surprise(Reach::Backend(pid));
                self.links.iter().for_each(|link| link.break_flow(port, link::Fault::Cut));
            }
            Fault::LoseCommitReply => self.links[instance].break_after("COMMIT", link::Fault::Forget),
            Fault::Partition => {
                self.later(Remedy::MendLink(instance))?;
                self.links[instance].set_admission(Admission::Ignore);
                self.links[instance].forget();
                self.scene.lock().doom(|tenure| tenure.instance == instance);
            }
            Fault::StallLink => {
                self.later(Remedy::MendLink(instance))?;
                self.links[instance].set_stalled(true);
            }
            Fault::KillPgpin => {
                self.remedy(|_, remedy| remedy == Remedy::ThawPgpin(instance));
                crate::assert_clean_record(&self.instances[instance]);
                self.surprise(Reach::Instance(instance));
                self.elders[instance].clear();
                self.instances[instance].restart();
            }
            Fault::UpgradePgpin => {
                if self.scene.lock().frozen_instances[instance] {
                    return None;
                }
                self.elders[instance].retain_mut(|elder| elder.status().inspect(|it| assert!(it.success())).is_none());
                self.elders[instance].push(self.instances[instance].upgrade());
            }
            Fault::FreezePgpin => {
                self.later(Remedy::ThawPgpin(instance))?;
                self.surprise(Reach::Instance(instance));
                self.signal_instance(instance, Signal::SIGSTOP);
                self.scene.lock().frozen_instances[instance] = true;
            }
            Fault::RestartPostgres | Fault::CrashPostgres => {
                self.remedy(|_, _| true);
                self.surprise(Reach::Server);
                if fault == Fault::CrashPostgres {
                    self.cluster.crash();
                }
                self.cluster.restart();
                self.surprise(Reach::Server);
            }
        }
        Some(())
    }

    /// Arranges the end of a fault, unless its victim already suffers from it.
    fn later(&mut self, remedy: Remedy) -> Option<()> {
        let due = Instant::now() + self.a_while();
        self.remedies.iter().all(|(_, other)| *other != remedy).then(|| self.remedies.push((due, remedy)))
    }

    fn remedy(&mut self, is_due: impl Fn(Instant, Remedy) -> bool) {
        for (_, remedy) in self.remedies.extract_if(.., |(due, remedy)| is_due(*due, *remedy)).collect::<Vec<_>>() {
            if let Remedy::ThawPgpin(instance) | Remedy::MendLink(instance) = remedy {
                // A heartbeat that was held up arrives now.
                self.scene.lock().new_leases.push(Reach::Instance(instance));
            }
            match remedy {
                Remedy::ThawBackend(pid) => {
                    self.signal_backend(pid, Signal::SIGCONT);
                    self.scene.lock().frozen_backends.retain(|other| *other != pid);
                }
                Remedy::ThawPgpin(instance) => {
                    self.surprise(Reach::Instance(instance));
                    self.signal_instance(instance, Signal::SIGCONT);
                    self.scene.lock().frozen_instances[instance] = false;
                }
                Remedy::MendLink(instance) => {
                    self.links[instance].set_stalled(false);
                    self.links[instance].set_admission(Admission::Relay);
                }
            }
        }
    }

    /// Often less than a lease, and sometimes twice as long.
    fn a_while(&mut self) -> Duration {
        LEASE.mul_f64(2.0 * self.random.f64().powi(2))
    }

    /// The seat and the backend of some lock's owner.
    fn owner(&mut self) -> Option<(usize, i32)> {
        let state = self.scene.lock();
        let owners = state
            .seats
            .iter()
            .enumerate()
            .filter_map(|(at, seat)| Some((at, state.history.tenures[seat.tenure?].pid?)));
        self.random.choice(owners.collect::<Vec<_>>())
    }

    /// Half the time an owner, if there is one.
    fn client(&mut self) -> Option<usize> {
        let owner = self.owner().filter(|_| self.random.bool()).map(|(seat, _)| seat);
        let state = self.scene.lock();
        let connected: Vec<_> = (0..state.seats.len()).filter(|seat| state.seats[*seat].socket.is_some()).collect();
        owner.or_else(|| self.random.choice(connected))
    }

    /// The pid and client port of a backend, which may be a control connection's. Half the time an owner's.
    fn backend(&mut self) -> Option<(i32, u16)> {
        let all = self.observer.backends();
        let owner = self.owner().filter(|_| self.random.bool());
        let owners = all.iter().find(|(pid, _)| owner.is_some_and(|(_, own)| own == *pid));
        owners.or_else(|| self.random.choice(&all)).copied()
    }

    fn signal_instance(&self, instance: usize, signal: Signal) {
        self.instances[instance].signal(signal);
        self.elders[instance].iter().for_each(|elder| elder.signal(signal));
    }

    fn kill_backend(&mut self, pid: i32) {
        self.surprise(Reach::Backend(pid));
        self.signal_backend(pid, Signal::SIGTERM);
    }

    /// Does nothing unless the pid is still that of a child of this test's server.
    fn signal_backend(&self, pid: i32, signal: Signal) {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        if status.contains(&format!("\nPPid:\t{}\n", self.cluster.process().pid())) {
            let _ = kill(Pid::from_raw(pid), signal);
        }
    }

    fn surprise(&self, reach: Reach) {
        self.scene.lock().history.surprises.push((Instant::now(), reach));
    }
}

impl Drop for Saboteur<'_> {
    fn drop(&mut self) {
        self.remedy(|_, _| true);
    }
}
