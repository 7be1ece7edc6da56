//! The fallback for a Jetson whose monitors cannot be read directly: the output of `tegrastats`.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::interface::{Description, JETSON_LAG_SECONDS, Problem, Rail, Sensor, Value};
use super::rails;
use crate::machine::board::{self, Root};
use crate::machine::scheduling::end_with_parent;

const INTERVAL_MS: &str = "100";
const FIRST_LINE_TIMEOUT: Duration = Duration::from_millis(1500);
/// A line older than this no longer stands for the present.
const MAX_AGE: Duration = Duration::from_millis(1200);
const MAX_LINE_BYTES: u64 = 8192;
const CURE: &str =
    "check that `tegrastats` prints power rails for this user; JetPack 5 shows them only to root";

/// A line about the board, and when it came.
type Line = (Instant, String);

struct Tegrastats {
    child: Child,
    lines: Receiver<Line>,
    latest: Option<Line>,
}

impl Tegrastats {
    fn start(program: PathBuf) -> Option<Self> {
        let mut command = Command::new(program);
        command.args(["--interval", INTERVAL_MS]);
        end_with_parent(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()));
        let (sender, lines) = mpsc::channel();
        let mut sensor = Self { child: command.spawn().ok()?, lines, latest: None };
        let output = sensor.child.stdout.take()?;
        thread::Builder::new().name("tegrastats".into()).spawn(move || follow(output, &sender)).ok()?;
        Some(sensor)
    }

    fn line(&mut self, limit: Duration) -> Result<String, Problem> {
        let next = self.lines.recv_timeout(limit).ok();
        self.latest = self.lines.try_iter().last().or(next).or(self.latest.take());
        match &self.latest {
            Some((at, line)) if at.elapsed() < MAX_AGE => Ok(line.clone()),
            _ => Err(Problem::new("tegrastats prints no readings", CURE)),
        }
    }

    fn read(&mut self, total: &[&str]) -> Result<Value, Problem> {
        let line = self.line(Duration::ZERO)?;
        let present = parse(&line);
        let watts = |name: &&str| match present.iter().find(|rail| rail.0 == *name) {
            Some(rail) => Ok(rail.1),
            None => Err(Problem::new(format!("tegrastats no longer prints {name}"), CURE)),
        };
        rails::sum(total.iter().map(watts)).map(Value::Watts)
    }
}

impl Drop for Tegrastats {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn follow(output: ChildStdout, lines: &Sender<Line>) {
    let publish = |line| _ = lines.send((Instant::now(), line));
    let mut output = BufReader::new(output);
    let mut line = Vec::new();
    while output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|bytes| bytes > 0) {
        let text = String::from_utf8_lossy(&line);
        if text.contains("RAM ") {
            publish(text.into_owned());
        }
        line.clear();
    }
    // Its last reading must not outlive it.
    publish(String::new());
}

pub fn find(root: &Root, description: &mut Description) -> Option<Sensor> {
    let installed = Some(root.path("/usr/bin/tegrastats")).filter(|program| program.is_file());
    let mut sensor =
        Tegrastats::start(installed.or_else(|| board::is_jetson(root).then(|| "tegrastats".into()))?)?;
    let line = sensor.line(FIRST_LINE_TIMEOUT).map_err(|problem| description.problems.push(problem)).ok()?;
    let present = parse(&line);
    if present.is_empty() {
        description.problems.push(Problem::new("tegrastats prints no power rails", CURE));
        return None;
    }
    let total = rails::total(&present.iter().map(|rail| rail.0).collect::<Vec<_>>());
    let counted = |name| total.as_ref().is_ok_and(|(rails, _)| rails.contains(&name));
    let rail = |&(name, watts)| Rail { counted: counted(name), name: String::from(name), watts: Some(watts) };
    description.rails = present.iter().map(rail).collect();
    let (total, scope) = total.map_err(|problem| description.problems.push(problem)).ok()?;
    description.source = Some("tegrastats".to_owned());
    description.scope = Some(scope);
    description.lag_ms = Some(JETSON_LAG_SECONDS * 1e3);
    Some(Box::new(move || sensor.read(total)))
}

/// The rails of one line, in watts. A rail is a name and then `now/average`, in milliwatts.
///
/// Memory sizes have the same shape, but end in their unit.
fn parse(line: &str) -> Vec<(&str, f64)> {
    let words: Vec<_> = line.split_whitespace().collect();
    let milliwatts = |figure: &str| figure.trim_end_matches("mW").parse::<u32>().ok();
    let rails = words.windows(2).filter(|pair| pair[0] != "NC").filter_map(|pair| {
        let figures = pair[1].split('/').map(milliwatts).collect::<Option<Vec<_>>>()?;
        (figures.len() > 1).then(|| (pair[0], f64::from(figures[0]) / 1e3))
    });
    rails.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_gives_its_boards_total() {
        let start = "01-02-2025 03:04:05 RAM 900/7620MB (lfb 9x4MB) SWAP 0/3810MB (cached 0MB) IRAM 0/252kB(lfb 252kB) \
                     CPU [9%@729,off] EMC_FREQ 4%@2133 GR3D_FREQ 0%@[305,305] APE 174 GPU@41C cpu@43.5C/44C";
        for (rails, watts) in [
            ("POM_5V_IN 3000/2900 POM_5V_GPU 400/380 POM_5V_CPU 600/590", 3.0),
            ("GPU 1000/9 CPU 2000/9 SOC 3000/9 CV 0/0 VDDRQ 500/9 SYS5V 1500/9", 8.0),
            ("VDD_IN 5000mW/4000mW VDD_CPU_GPU_CV 900mW/800mW VDD_SOC 1400mW/1300mW", 5.0),
            (
                "VDD_GPU_SOC 3000mW/9mW VDD_CPU_CV 1000mW/9mW VIN_SYS_5V0 4000mW/9mW NC 0mW/0mW VDDQ_VDD2_1V8AO 700mW/9mW",
                8.0,
            ),
            ("VDD_GPU_SOC 3000mW/9mW/9000mW VDD_CPU_CV 1000mW/9mW/9000mW VIN_SYS_5V0 5000mW/9mW/9000mW", 9.0),
            ("VDD_GPU 4000mW/9mW VDD_CPU_SOC_MSS 7000mW/9mW VIN_SYS_5V0 6000mW/9mW VIN 25000mW/9mW", 17.0),
        ] {
            let line = format!("{start} {rails}");
            let present = parse(&line);
            let (total, _) = rails::total(&present.iter().map(|rail| rail.0).collect::<Vec<_>>()).unwrap();
            let counted = present.iter().filter(|rail| total.contains(&rail.0));
            assert_eq!(counted.map(|rail| rail.1).sum::<f64>(), watts, "{rails}");
        }
        assert_eq!(parse(start), []);
    }
}
