use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;
use std::{fs, io};

use super::interface::Rail;
use super::*;
use crate::machine::board::simulated::Tree;
use crate::machine::measure::Scope;

const CHIP: &str = "/sys/class/hwmon/hwmon1";

fn search(tree: &Tree) -> (Option<Sensor>, Description) {
    find(&Root::new(Some(tree.folder())), Search::FilesOnly)
}

fn assert_reads(mut sensor: Sensor, expected: f64) {
    let (Value::Watts(value) | Value::Joules(value)) = sensor().unwrap();
    assert!((value - expected).abs() < 1e-9, "{value} is not {expected}");
}

#[test]
fn each_board_has_its_total_and_no_rail_counts_twice() {
    for (board, source, watts, rails) in [
        ("nano", "ina3221x", 3.0, 3),
        ("xavier-nx", "ina3221", 4.0, 3),
        ("orin-nano", "ina3221", 5.0, 3),
        ("agx-orin", "ina3221", 9.0, 4),
        ("thor", "ina3221", 17.0, 4),
    ] {
        let tree = Tree::of(board);
        let (sensor, found) = search(&tree);
        assert_reads(sensor.unwrap(), watts);
        assert_eq!((found.source.as_deref(), found.scope), (Some(source), Some(Scope::Module)));
        assert_eq!((found.rails.len(), found.lag_ms), (rails, Some(430.0)), "{board}");
        assert_eq!(found.problems, [], "{board}");
    }
}

#[test]
fn where_each_read_waits_for_an_average_a_sample_reads_one_file() {
    let tree = Tree::empty();
    let set = |file: String, text: &str| tree.write(&format!("{CHIP}/{file}"), text);
    let set_all = |kind: &str, text| (1..=3).for_each(|n| set(format!("{kind}{n}_input"), text));
    set("name".into(), "ina3221");
    set("update_interval".into(), "430");
    for (n, label) in (1..).zip(["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"]) {
        set(format!("in{n}_label"), label);
    }
    set_all("in", "10000");
    set_all("curr", "100");
    let (sensor, found) = search(&tree);
    let mut sensor = sensor.unwrap();
    let mut watts = || sensor().map(|(Value::Watts(watts) | Value::Joules(watts))| watts.round());
    set_all("in", "20000");
    set_all("curr", "200");
    assert_eq!(([(); 4].map(|()| watts().unwrap()), found.lag_ms), ([4.0, 5.0, 6.0, 6.0], Some(1290.0)));
    assert_eq!((0..200).map(|_| watts().unwrap()).fold(0.0, f64::max), 12.0);
    set("curr2_input".into(), "gone");
    assert!((0..9).map(|_| watts()).collect::<Vec<_>>()[3..].iter().all(Result::is_err));
}

#[test]
fn a_chip_under_two_paths_counts_once() {
    let tree = Tree::of("xavier-nx");
    fs::create_dir_all(tree.path("/sys/class/hwmon")).unwrap();
    symlink("../../bus/i2c/drivers/ina3221/7-0040/hwmon/hwmon4", tree.path(CHIP)).unwrap();
    assert_reads(search(&tree).0.unwrap(), 4.0);
}

#[test]
fn thors_carrier_input_stands_alone_under_a_wider_scope() {
    let tree = Tree::of("thor");
    fs::remove_file(tree.path("/sys/class/hwmon/hwmon4/curr2_input")).unwrap();
    let (sensor, found) = search(&tree);
    assert_reads(sensor.unwrap(), 25.0);
    assert_eq!((found.source.as_deref(), found.scope), (Some("ina238"), Some(Scope::ModuleAndCarrier)));
}

#[test]
fn unknown_rails_are_listed_without_a_total() {
    let tree = Tree::of("orin-nano");
    tree.write(&format!("{CHIP}/in1_label"), "VDD_NEW");
    let (sensor, found) = search(&tree);
    assert!(sensor.is_none() && found.source.is_none());
    assert_eq!(found.rails[0], Rail { name: "VDD_NEW".into(), counted: false, watts: Some(5.0) });
    assert!(found.problems[0].message.contains("VDD_NEW"));
}

#[test]
fn the_lag_follows_the_chips_settings_on_either_kernel() {
    for (samples, interval, lag_ms) in [
        ("1024", "1", 860.0),
        ("64", "54", 54.0),
        ("1", "7", 7.0),
        ("16", "6", 96.0),
        ("", "1", 430.0),
        ("", "215", 215.0),
        ("512", "", 430.0),
        ("99999999999", "-3", 2000.0),
    ] {
        let tree = Tree::of("orin-nano");
        tree.write(&format!("{CHIP}/samples"), samples);
        tree.write(&format!("{CHIP}/update_interval"), interval);
        assert_eq!(search(&tree).1.lag_ms, Some(lag_ms), "{samples} samples every {interval}");
    }
}

#[test]
fn nonsense_is_an_error_and_the_sensor_recovers() {
    let tree = Tree::of("orin-nano");
    let mut sensor = search(&tree).0.unwrap();
    let current = format!("{CHIP}/curr1_input");
    for nonsense in ["", "NaN", "inf", "12 mA", "\u{0}\u{1b}[2J", "-900", "0", "4294967295", &"9".repeat(99)]
    {
        tree.write(&current, nonsense);
        assert!(sensor().is_err(), "{nonsense:?}");
    }
    fs::remove_file(tree.path(&current)).unwrap();
    assert!(sensor().unwrap_err().message.contains("curr1_input"));
    assert!(Command::new("mkfifo").arg(tree.path(&current)).status().unwrap().success());
    assert!(sensor().unwrap_err().message.contains("not a regular file"));
    fs::remove_file(tree.path(&current)).unwrap();
    tree.write(&current, "2000");
    assert_reads(sensor, 10.0);
}

#[test]
fn a_forbidden_file_comes_with_the_command_that_opens_it() {
    let denied = io::Error::from(io::ErrorKind::PermissionDenied);
    let cure = |path| Problem::unreadable(Path::new(path), &denied).cure;
    assert!(cure("/sys/class/hwmon/hwmon4/in1_label").ends_with("chmod a+r /sys/class/hwmon/hwmon4/*"));
    assert!(cure("/sys/class/powercap/intel-rapl:0/energy_uj").ends_with("powercap/*/energy_uj"));
}

#[test]
fn rapl_adds_packages_and_memory_across_a_wraparound() {
    let tree = Tree::empty();
    let zones = [
        ("intel-rapl:0", "package-0"),
        ("intel-rapl:0:0", "core"),
        ("intel-rapl:0:1", "dram"),
        ("intel-rapl:0/intel-rapl:0:1", "dram"),
        ("intel-rapl:1", "psys"),
        ("intel-rapl-mmio:0", "package-0"),
    ];
    let set =
        |zone: &str, file: &str, text: &str| tree.write(&format!("/sys/class/powercap/{zone}/{file}"), text);
    for (zone, name) in zones {
        set(zone, "name", name);
        set(zone, "max_energy_range_uj", "10000000");
        set(zone, "energy_uj", "9000000");
    }
    let (sensor, found) = search(&tree);
    for (zone, _) in zones {
        set(zone, "energy_uj", "500000");
    }
    assert_reads(sensor.unwrap(), 3.0);
    assert_eq!((found.source.as_deref(), found.scope), (Some("rapl"), Some(Scope::Cpu)));
}

#[test]
fn tegrastats_stands_in_for_unreadable_monitors() {
    let tree = Tree::of("orin-nano");
    tree.write(&format!("{CHIP}/curr1_input"), "");
    let program = "/usr/bin/tegrastats";
    let line = "RAM 9/7620MB VDD_IN 6500mW/1mW VDD_SOC 1400mW/1mW";
    tree.write("/script", &format!("#!/bin/sh\nwhile echo '{line}'; do sleep 0.1; done"));
    // Another test's child could inherit a file that we were writing, and then it could not be run.
    fs::create_dir_all(tree.path("/usr/bin")).unwrap();
    assert!(Command::new("cp").args([tree.path("/script"), tree.path(program)]).status().unwrap().success());
    fs::set_permissions(tree.path(program), fs::Permissions::from_mode(0o755)).unwrap();
    let (sensor, found) = find(&Root::new(Some(tree.folder())), Search::Full);
    assert_reads(sensor.unwrap(), 6.5);
    assert_eq!(found.source.as_deref(), Some("tegrastats"));
}
