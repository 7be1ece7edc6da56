# Makes seven of Nav2's actions usable by voice. docs/clients.md has the commands.
# Set the bounds, the speeds and the frame to those of your robot.
version: 1
tools:
  spin:
    description: Turn or rotate on the spot by an angle.
    parameters:
      target_yaw:
        description: The angle
        unit: rad
        positive: [left, anticlockwise, anti-clockwise, counterclockwise, counter-clockwise]
        negative: [right, clockwise]
        minimum: -6.2832
        maximum: 6.2832
      time_allowance: &two_minutes {value: {sec: 120, nanosec: 0}}
      disable_collision_checks: &never {value: false}
    success: I have turned.

  drive_on_heading:
    description: Drive or move straight forward by a distance.
    parameters: &straight
      target.x: {description: The distance, unit: m, minimum: 0, maximum: 10, required: true}
      target.y: {value: 0}
      target.z: {value: 0}
      speed: {unit: m/s, minimum: 0.01, maximum: 0.5, default: 0.15}
      time_allowance: *two_minutes
      disable_collision_checks: *never
    success: I have driven {target.x} metres forward.

  back_up:
    description: Reverse, or drive straight backwards, by a distance.
    parameters: *straight
    success: I have backed up {target.x} metres.

  wait:
    description: Wait or pause for a length of time.
    parameters:
      time.sec: {description: How long, unit: s, minimum: 0, required: true}
      time.nanosec: {value: 0}
    success: I have waited.

  navigate_to_pose:
    description: Go to the x and y coordinates of a point on the map.
    parameters:
      pose.header: {value: {frame_id: map}}
      pose.pose.position.x: {unit: m, required: true}
      pose.pose.position.y: {unit: m, required: true}
      pose.pose.position.z: {value: 0}
      pose.pose.orientation: {value: {w: 1}}
      behavior_tree: {value: ""}
    success: I have arrived.

  dock_robot:
    description: Go to a charging dock or station, and dock there.
    parameters:
      dock_id: {description: The dock's name}
      use_dock_id: {value: true}
      dock_pose: {value: {}}
      dock_type: {value: ""}
      max_staging_time: {value: 1000}
      navigate_to_staging_pose: {value: true}
    success: I am docked.

  undock_robot:
    description: Undock, and leave the charging dock.
    parameters:
      dock_type: {value: ""}
      max_undocking_time: {value: 30}
    success: I have left the dock.
