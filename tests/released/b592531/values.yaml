version: 1
lists:
  - parameters: [go_to.waypoint]
    values: [loading_bay, packing_1]
    aliases:
      loading_bay: [shipping, the ramp]
    with: {loading_bay: {floor: ground}}
  - parameters: [device]
    values: [lamp_7]
    aliases: {lamp_7: [reading lamp]}
