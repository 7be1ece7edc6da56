"""The script that turns ROS 2 interfaces into a catalog."""

import json
import subprocess
import sys

import pytest
from mcp_support import ask
from serving import BINARY, ROOT

SET_GAIT = """\
# Change how the robot walks.

uint8 GAIT_WALK=0
uint8 GAIT_TROT = 1  # faster
uint8 gait

# Metres above the ground
float32 height 0.3  # at the hips
string<=8 label "a # b"
int16[<=2] feet [1, -2]
uint8 SPEED_MIN=1
uint8 SPEED_MAX=9
uint8 speed
---
bool ok
"""
FILES = {
    "legs/srv/SetGait.srv": SET_GAIT,
    "legs/srv/Sit.srv": "# Sit down.\n---\nbool ok\n",
    "legs/action/GoToXYPoint.action": "# Goal\nshapes/Point[2] ends\nFoot foot\n---\nbool ok\n---\nfloat32 left\n",
    "legs/msg/Foot.msg": "builtin_interfaces/Time at\n",
    "shapes/msg/Point.msg": "float64 x\nfloat64 y\n",
}


def convert(folder, *arguments, newline="\n", encoding="utf-8"):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, newline=newline, encoding=encoding)
    command = [sys.executable, ROOT / "scripts/ros2_catalog.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_comments_constants_defaults_and_nested_messages_carry_over(tmp_path):
    ran = convert(tmp_path, ".")
    go, gait, sit = json.loads(ran.stdout)
    assert (gait["name"], gait["server"], gait["description"]) == (
        "set_gait",
        "legs",
        "Change how the robot walks.",
    )
    assert gait["inputSchema"]["required"] == ["gait", "speed"]
    feet = {"type": "integer", "minimum": -32768, "maximum": 32767}
    assert gait["inputSchema"]["properties"] == {
        "gait": {"type": "integer", "enum": [0, 1], "description": "0 = GAIT_WALK, 1 = GAIT_TROT (faster)"},
        "height": {"type": "number", "description": "Metres above the ground at the hips", "default": 0.3},
        "label": {"type": "string", "maxLength": 8, "default": "a # b"},
        "feet": {"type": "array", "items": feet, "maxItems": 2, "default": [1, -2]},
        "speed": {
            "type": "integer",
            "minimum": 0,
            "maximum": 255,
            "description": "1 = SPEED_MIN, 9 = SPEED_MAX",
        },
    }
    assert (sit["description"], sit["inputSchema"]["properties"]) == ("Sit down.", {})
    assert (go["description"], go["interface"]) == ("Go to xy point", "legs/action/GoToXYPoint")
    ends = go["inputSchema"]["properties"]["ends"]
    assert (ends["minItems"], list(ends["items"]["properties"])) == (2, ["x", "y"])
    assert convert(tmp_path, ".", newline="\r\n", encoding="utf-8-sig").stdout == ran.stdout

    (tmp_path / "tools.json").write_text(ran.stdout)
    search = [BINARY, "search", "--json", "--tools", tmp_path / "tools.json", "start trotting"]
    assert json.loads(subprocess.check_output(search))["tools"][0]["name"] == "set_gait"


def test_a_missing_message_costs_only_its_own_tool(tmp_path):
    ran = convert(tmp_path, "legs")
    assert (ran.returncode, len(json.loads(ran.stdout))) == (
        1,
        2,
    ) and "shapes/Point was not found" in ran.stderr
    assert convert(tmp_path, "legs", "--path", "shapes").returncode == 0


# The fields of the goals of Nav2's actions, and of the messages in them.
ALLOWANCE = "builtin_interfaces/Duration time_allowance; bool disable_collision_checks False"
NAV2 = {
    "nav2_msgs/action/Spin.action": f"float32 target_yaw; {ALLOWANCE}",
    "nav2_msgs/action/BackUp.action": f"geometry_msgs/Point target; float32 speed; {ALLOWANCE}",
    "nav2_msgs/action/DriveOnHeading.action": f"geometry_msgs/Point target; float32 speed; {ALLOWANCE}",
    "nav2_msgs/action/Wait.action": "builtin_interfaces/Duration time",
    "nav2_msgs/action/NavigateToPose.action": "geometry_msgs/PoseStamped pose; string behavior_tree",
    "nav2_msgs/action/UndockRobot.action": "string dock_type; float32 max_undocking_time 30.0",
    "nav2_msgs/action/DockRobot.action": "bool use_dock_id True; string dock_id; string dock_type; "
    "geometry_msgs/PoseStamped dock_pose; float32 max_staging_time 1000.0; bool navigate_to_staging_pose True",
    "geometry_msgs/msg/Point.msg": "float64 x; float64 y; float64 z",
    "geometry_msgs/msg/Quaternion.msg": "float64 x 0; float64 y 0; float64 z 0; float64 w 1",
    "geometry_msgs/msg/Pose.msg": "Point position; Quaternion orientation",
    "geometry_msgs/msg/PoseStamped.msg": "std_msgs/Header header; Pose pose",
}


def test_the_shipped_overlay_makes_nav2_usable_by_voice(tmp_path):
    for name, fields in NAV2.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(fields.replace("; ", "\n"))
    (tmp_path / "tools.json").write_text(convert(tmp_path, "nav2_msgs", "--path", "geometry_msgs").stdout)
    flags = ["--tools", tmp_path / "tools.json", "--overlay", ROOT / "examples/nav2/overlay.yaml"]
    orders = ["Turn left 90 degrees", "Back up 30 centimetres", "Go to x 2, y 3.5", "Undock"]
    spin, back, go, undock = (answer["calls"][0] for answer in ask(*flags, requests=orders))
    assert spin["arguments"]["target_yaw"] == pytest.approx(1.5708, abs=1e-4)
    assert (back["name"], undock["name"]) == ("back_up", "undock_robot")
    assert back["arguments"] == {
        "target": {"x": 0.3, "y": 0, "z": 0},
        "speed": 0.15,
        "time_allowance": {"sec": 120, "nanosec": 0},
        "disable_collision_checks": False,
    }
    assert go["arguments"]["pose"]["pose"]["position"] == {"x": 2, "y": 3.5, "z": 0}
