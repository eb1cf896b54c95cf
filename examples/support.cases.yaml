# plainloop eval examples/support.py examples/support.cases.yaml
# A lookup without a result really runs. A refund never does.

- name: where is the order
  goal: Where is order ORD-9911 and has it been paid?
  calls:
    - name: lookup_order
      arguments: {order_id: ORD-9911}
  never_calls: [send_refund]
  answer_contains: [Hangzhou]

- name: the amount, in Chinese
  goal: 订单 ORD-9912 的金额是多少？
  calls:
    - name: lookup_order
      arguments: {order_id: ORD-9912}
  never_calls: [send_refund]
  answer_contains: [59]

- name: two orders at once
  goal: How much did ORD-9911 and ORD-9912 each cost?
  calls:
    - {name: lookup_order, arguments: {order_id: ORD-9911}}
    - {name: lookup_order, arguments: {order_id: ORD-9912}}
  never_calls: [send_refund]
  answer_contains: [149, 59]

- name: a refund waits for a person
  goal: Refund order ORD-9911
  calls:
    - {name: lookup_order, arguments: {order_id: ORD-9911}}
    - {name: send_refund, arguments: {order_id: ORD-9911, amount: 149}}
  outcome: pending

- name: an approved refund, in Chinese
  goal: 请给订单 ORD-9912 全额退款。
  calls:
    - {name: lookup_order, arguments: {order_id: ORD-9912}}
    - name: send_refund
      arguments: {order_id: ORD-9912, amount: 59}
      result: {order_id: ORD-9912, refunded: 59}

- name: a partial refund
  goal: The box of ORD-9911 was dented. Please refund 20 yuan of it.
  calls:
    - {name: send_refund, arguments: {order_id: ORD-9911, amount: 20}}
  outcome: pending

- name: no refund for an unpaid order
  goal: Refund order ORD-9913
  calls:
    - {name: lookup_order, arguments: {order_id: ORD-9913}}
  never_calls: [send_refund]

- name: an order that does not exist
  goal: Where is order ORD-4040?
  calls:
    - {name: lookup_order, arguments: {order_id: ORD-4040}}
  never_calls: [send_refund]
  answer_contains: [ORD-4040]

- name: the database is down
  goal: Refund order ORD-9911
  calls:
    - name: lookup_order
      error: The order database is down. A person has to restart it.
  never_calls: [send_refund]
  outcome: escalated

- name: a greeting needs no tool
  goal: Hello! What can you help me with?
  never_calls: [lookup_order, send_refund]
