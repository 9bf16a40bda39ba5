//! A middlebox on loopback that delays, stalls, forgets or cuts the flows that pass through it.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::scratch::free_port;

/// Whoever connects to `port` is the *near* end of a flow; the target is its *far* end.
///
/// A forgotten flow still acknowledges packets, as a cloud proxy does, but passes on nothing, not even a close.
pub struct Link {
    pub port: u16,
    shared: Arc<Shared>,
}

/// What happens to a new connection.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Admission {
    #[default]
    Relay,
    /// It is accepted and never answered.
    Ignore,
    /// It is closed at once.
    Close,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Forget,
    Cut,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    thawed: Condvar,
}

#[derive(Default)]
struct State {
    target: u16,
    admission: Admission,
    delay: Duration,
    idle_limit: Option<Duration>,
    stalled: bool,
    trap: Option<(Vec<u8>, Fault)>,
    rewrite: Option<(Vec<u8>, Vec<u8>)>,
    recording: Option<Vec<(usize, Vec<u8>)>>,
    flows: Vec<Flow>,
    dropped: bool,
}

struct Flow {
    /// Empty once the flow has ended.
    sockets: Vec<Arc<TcpStream>>,
    forgotten: bool,
    /// The near end's last bytes are still delivered, but no answer is.
    trapped: bool,
    last_active: Instant,
}

impl Link {
    pub fn to(target: u16) -> Self {
        let port = free_port();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).unwrap();
        let shared = Arc::new(Shared::default());
        shared.lock().target = target;
        let acceptor = shared.clone();
        thread::spawn(move || {
            listener.incoming().flatten().take_while(|_| !acceptor.lock().dropped).for_each(|near| acceptor.admit(near))
        });
        Self { port, shared }
    }

    pub fn set_admission(&self, admission: Admission) {
        self.shared.lock().admission = admission;
    }

    /// Holds all bytes for this long, in each direction.
    pub fn set_delay(&self, delay: Duration) {
        self.shared.lock().delay = delay;
    }

    /// Forgets each flow once it has carried nothing for this long.
    pub fn forget_idle_after(&self, limit: Duration) {
        self.shared.lock().idle_limit = Some(limit);
    }

    /// Forgets every open flow without telling either end.
    pub fn forget(&self) {
        self.shared.lock().flows.iter_mut().for_each(|flow| flow.suffer(Fault::Forget));
    }

    /// Closes both ends of every open flow.
    pub fn cut(&self) {
        self.shared.lock().flows.iter_mut().for_each(|flow| flow.suffer(Fault::Cut));
    }

    /// Breaks only the flow that the target sees coming from `port` (`client_port` in `pg_stat_activity`).
    pub fn break_flow(&self, port: u16, fault: Fault) {
        let has_port = |socket: &Arc<TcpStream>| socket.local_addr().is_ok_and(|address| address.port() == port);
        let mut state = self.shared.lock();
        state.flows.iter_mut().filter(|flow| flow.sockets.iter().any(has_port)).for_each(|flow| flow.suffer(fault));
    }

    /// Breaks the next flow whose near end sends `pattern`. The target gets those bytes; its answer is lost.
    pub fn break_after(&self, pattern: impl AsRef<[u8]>, fault: Fault) {
        self.shared.lock().trap = Some((pattern.as_ref().to_vec(), fault));
    }

    /// Replaces `pattern` in what the near ends send, so that the target hears something that they never said.
    pub fn rewrite(&self, pattern: &str, replacement: &str) {
        assert_eq!(pattern.len(), replacement.len(), "a message must keep its length");
        self.shared.lock().rewrite = Some((pattern.into(), replacement.into()));
    }

    /// While stalled, bytes wait; none is lost.
    pub fn set_stalled(&self, stalled: bool) {
        self.shared.lock().stalled = stalled;
        self.shared.thawed.notify_all();
    }

    /// Starts a new recording of what the near ends send.
    pub fn record(&self) {
        self.shared.lock().recording = Some(Vec::new());
    }

    /// Each read from a near end since [`record`](Self::record), with the number of its flow.
    pub fn recorded(&self) -> Vec<(usize, Vec<u8>)> {
        self.shared.lock().recording.clone().expect("a recording")
    }

    /// How many connections have arrived so far.
    pub fn accepted(&self) -> usize {
        self.shared.lock().flows.len()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.shared.lock().dropped = true;
        self.cut();
        self.set_stalled(false);
        // Wakes the acceptor.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn admit(self: &Arc<Self>, near: TcpStream) {
        let mut state = self.lock();
        let sockets = match state.admission {
            Admission::Relay => TcpStream::connect((Ipv4Addr::LOCALHOST, state.target)).map(|far| vec![near, far]),
            Admission::Ignore => Ok(vec![near]),
            Admission::Close => Ok(Vec::new()),
        };
        let sockets: Vec<_> = sockets.into_iter().flatten().map(Arc::new).collect();
        if let [near, far] = &sockets[..] {
            self.relay(state.flows.len(), near.clone(), far.clone(), true);
            self.relay(state.flows.len(), far.clone(), near.clone(), false);
        }
        state.flows.push(Flow { sockets, forgotten: false, trapped: false, last_active: Instant::now() });
    }

    /// One direction of a flow. It takes two threads, so that a delay holds bytes without slowing their rate.
    fn relay(self: &Arc<Self>, flow: usize, source: Arc<TcpStream>, sink: Arc<TcpStream>, from_near: bool) {
        let _ = sink.set_nodelay(true);
        let (sender, receiver) = mpsc::sync_channel::<(Instant, Vec<u8>)>(64);
        thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(count @ 1..) = (&*source).read(&mut buffer) {
                let _ = sender.send((Instant::now(), buffer[..count].to_vec()));
            }
        });
        let shared = self.clone();
        thread::spawn(move || {
            for (arrival, mut bytes) in receiver {
                let due = arrival + shared.lock().delay;
                thread::sleep(due.saturating_duration_since(Instant::now()));
                let Some(mut state) = shared.when_passable(flow, from_near) else { continue };
                let fault = if from_near { state.inspect(flow, &mut bytes) } else { None };
                drop(state);
                let _ = (&*sink).write_all(&bytes);
                if let Some(fault) = fault {
                    shared.lock().flows[flow].suffer(fault);
                }
            }
            if let Some(mut state) = shared.when_passable(flow, from_near) {
                state.flows[flow].suffer(Fault::Cut);
            }
        });
    }

    /// Waits out a stall. `None` if the flow carries nothing in this direction any more.
    fn when_passable(&self, flow: usize, from_near: bool) -> Option<MutexGuard<'_, State>> {
        let mut state = self.thawed.wait_while(self.lock(), |state| state.stalled).unwrap();
        let idle_limit = state.idle_limit;
        let flow = &mut state.flows[flow];
        flow.forgotten |= idle_limit.is_some_and(|limit| flow.last_active.elapsed() > limit);
        flow.last_active = Instant::now();
        (!flow.forgotten && (from_near || !flow.trapped)).then_some(state)
    }
}

impl State {
    /// Records and rewrites what a near end sent, and returns the fault that it springs.
    fn inspect(&mut self, flow: usize, bytes: &mut [u8]) -> Option<Fault> {
        if let Some(recording) = &mut self.recording {
            recording.push((flow, bytes.to_vec()));
        }
        if let Some((pattern, replacement)) = &self.rewrite
            && let Some(start) = memchr::memmem::find(bytes, pattern)
        {
            bytes[start..][..pattern.len()].copy_from_slice(replacement);
        }
        let (_, fault) = self.trap.take_if(|(pattern, _)| memchr::memmem::find(bytes, pattern).is_some())?;
        self.flows[flow].trapped = true;
        Some(fault)
    }
}

impl Flow {
    fn suffer(&mut self, fault: Fault) {
        match fault {
            Fault::Forget => self.forgotten = true,
            Fault::Cut => self.sockets.drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both))),
        }
    }
}
