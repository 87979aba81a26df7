//! The least that any passive capture costs: a ring whose packets are copied once and discarded.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use brokerscope::internals::{Ring, open_sockets};

pub struct BareReader(Arc<AtomicBool>, JoinHandle<()>);

impl BareReader {
    pub fn start(port: u16) -> Self {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let (flag, (opened, wait)) = (is_stopped.clone(), std::sync::mpsc::channel());
        let thread = std::thread::spawn(move || {
            let sockets = open_sockets(1).expect("this benchmark needs root");
            let mut ring = Ring::open(&sockets[0], &[(port, None)].into()).unwrap();
            opened.send(()).unwrap();
            let mut copy = Vec::new();
            while !flag.load(Ordering::Relaxed) {
                ring.read_block(Duration::from_millis(100), |packet, _| {
                    packet.clone_into(std::hint::black_box(&mut copy));
                });
            }
        });
        wait.recv().unwrap();
        Self(is_stopped, thread)
    }

    pub fn stop(self) {
        self.0.store(true, Ordering::Relaxed);
        self.1.join().unwrap();
    }
}
