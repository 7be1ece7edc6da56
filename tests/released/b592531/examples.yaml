version: 1
examples:
  go_to: [Off to shipping]
  house/switch_on: [Wake the reading lamp]
  lock_door: [Batten the hatches, Bedtime]
