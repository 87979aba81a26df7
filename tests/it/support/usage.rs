//! What a process has used, from Linux's `/proc`.

/// With no consumer attached, a replay still pauses this long after its trial.
pub const TRIAL_WAIT_SECONDS: f64 = 0.5;

/// User and system time, over all its threads.
pub fn cpu_seconds(process: u32) -> f64 {
    const TICKS_PER_SECOND: f64 = 100.0;
    let status =
        std::fs::read_to_string(format!("/proc/{process}/stat")).expect("this needs Linux");
    let after_name = status.rsplit_once(") ").unwrap().1;
    after_name.split(' ').skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>()
        / TICKS_PER_SECOND
}

/// `VmRSS` for resident memory now, `VmHWM` for its peak.
pub fn memory_megabytes(process: u32, field: &str) -> f64 {
    let status =
        std::fs::read_to_string(format!("/proc/{process}/status")).expect("this needs Linux");
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1_024.0 / 1e6
}

/// The entries of a folder such as `fd` or `task`.
pub fn count_of(process: u32, folder: &str) -> usize {
    std::fs::read_dir(format!("/proc/{process}/{folder}")).expect("this needs Linux").count()
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
