//! The signals that an agent acts on. Signals that would end the process start a clean shutdown
//! instead, where they can be handled, so that no tap is left on a broker.

#[cfg(not(unix))]
pub use self::elsewhere::{Hangups, stop_signal};
#[cfg(unix)]
pub use self::unix::{Hangups, stop_signal};

#[cfg(unix)]
mod unix {
    use std::io::Result;

    use futures_util::future::select_all;
    use libc::{
        SIGABRT, SIGALRM, SIGINT, SIGPROF, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGVTALRM, SIGXCPU,
        SIGXFSZ,
    };
    use tokio::signal::unix::{Signal, SignalKind, signal};

    pub fn stop_signal() -> Result<impl Future<Output = ()>> {
        // With a handler for SIGXFSZ, exceeding the file size limit fails the write instead of
        // ending the process.
        drop(signal(SIGXFSZ.into())?);
        let ending = [
            SIGINT, SIGTERM, SIGQUIT, SIGABRT, SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF,
            SIGXCPU,
        ];
        #[cfg(target_os = "linux")]
        let ending = ending
            .into_iter()
            .chain([libc::SIGIO, libc::SIGPWR])
            .chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
        let mut signals =
            ending.into_iter().map(|number| signal(number.into())).collect::<Result<Vec<_>>>()?;
        Ok(async move { drop(select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))).await) })
    }

    pub struct Hangups(Signal);

    impl Hangups {
        pub fn listen() -> Result<Self> {
            signal(SignalKind::hangup()).map(Self)
        }

        pub async fn next(&mut self) -> Option<()> {
            self.0.recv().await
        }
    }
}

#[cfg(not(unix))]
mod elsewhere {
    use std::io::Result;

    pub fn stop_signal() -> Result<impl Future<Output = ()>> {
        Ok(async { drop(tokio::signal::ctrl_c().await) })
    }

    pub struct Hangups;

    impl Hangups {
        pub fn listen() -> Result<Self> {
            Ok(Self)
        }

        pub async fn next(&mut self) -> Option<()> {
            None
        }
    }
}
