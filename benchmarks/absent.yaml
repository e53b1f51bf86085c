# Cases for `python -m benchmarks.absent`. A model wrote the texts, so they are model-labelled.
# Each schema has texts that are such a thing (`present`) and texts that are not (`absent`), most of them on a nearby topic.
# The question's wording was chosen on `tuning` alone. A field is a string unless it says otherwise.
tuning:
  - title: Invoice
    description: An invoice found in an e-mail. Use null for facts that are not stated.
    fields: {vendor: string, invoice_number: string, total: number}
    present:
      - "Hello, here's invoice 0042 from Pixel & Pine Studio. Logo design, £850. Total £910. Cheers, Tom"
      - "Brightwater Plumbing, no. 7731. Replaced boiler valve. Amount due: $240.00 within 14 days."
      - "Please pay EUR 1,200 for March hosting, our reference INV-88. Regards, Nordnet AB"
      - "发票号码 20331，销售方：华星文具有限公司，打印纸十箱，合计 1,450 元。"
      - "Your bill from Citywide Couriers (A-5521) comes to $86.40 and is payable by Friday."
    absent:
      - "Hi team, the office is closed on Friday for the carpet cleaning. Please take your plants home. - Priya"
      - "From next month, send all invoices to the new finance address and not to me."
      - "Our spring sale starts today: desks from $199, chairs from $89!"
      - "各位同事，周五下午三点在二楼开会，请准时参加。"
      - "Could you tell me roughly what a new logo would cost? We have no budget yet."
  - title: CalendarEvent
    fields: {name: string, date: string, place: string}
    present:
      - "Design review on Tuesday at 3pm in room 4B. Bring the mock-ups."
      - "You're invited to Maya's birthday dinner, 12 June, 7 o'clock, at Luigi's."
      - "Dentist, 9:30 on March 3rd, High Street surgery."
      - "年会定于1月18日晚六点在国际饭店举行。"
      - "The parents' evening will be held in the school hall on 5 October."
    absent:
      - "I hate meetings. Most of them could have been an e-mail."
      - "The calendar app crashes whenever I rotate my phone."
      - "Thanks for the report, the figures look right to me."
      - "这款手机电池很耐用，拍照也清楚。"
      - "Water boils at a lower temperature at high altitude."
  - description: A job advertisement
    fields: {role: string, company: string, salary: string}
    present:
      - "Kestrel Labs is hiring a senior data engineer in Berlin, €85k. Apply by May."
      - "Wanted: weekend barista at Bean There, £12 an hour, no experience needed."
      - "Join Oakfield School as a maths teacher from September. Send us your CV."
      - "星海科技招聘前端工程师，月薪两万，工作地点深圳。"
      - "We have an opening for a night-shift forklift driver at Redline Logistics."
    absent:
      - "I quit my job at Kestrel Labs last week and I have never slept better."
      - "Unemployment fell to 4.1% in June, the statistics office said."
      - "Oakfield School will be shut on Monday because of the snow."
      - "我们公司的食堂最近换了新厨师，菜很好吃。"
      - "For sale: oak dining table, seats six, £120, collection only."
  - fields: {street: string, city: string, postcode: string}
    present:
      - "Please ship it to 14 Mill Lane, Leeds LS1 4AB."
      - "We've moved! Find us at 220 Harbor Blvd, San Diego, CA 92101."
      - "Rechnung an: Gartenstraße 8, 10115 Berlin"
      - "收货地址：杭州市西湖区文三路90号，邮编310012。"
      - "My mother lives at 3 Rue Verte in Lyon, 69003, second floor."
    absent:
      - "I'll send you my address later, when I know where I am staying."
      - "The streets were empty and the whole city seemed asleep."
      - "Order 92101 has been packed and will leave tomorrow."
      - "快递太慢了，等了一个星期还没到。"
      - "Can you reset my password? I am locked out."
  - title: BugReport
    description: A report of a fault in software
    fields: {summary: string, steps: string, severity: string}
    present:
      - "The app crashes when I tap Export with an empty list. Version 2.3 on Android."
      - "Since the update, the login page just reloads after I enter my password."
      - "Totals in the cart are off by one cent when a coupon is applied."
      - "点击保存按钮后页面一直转圈，数据没有保存成功。"
      - "TypeError in parser.py line 40 whenever the file has no header."
    absent:
      - "Love the new version, it is so much faster. Great work!"
      - "It would be nice to have a dark mode some day."
      - "There are little green bugs all over my tomato plants."
      - "请问你们的软件有学生优惠吗？"
      - "Version 2.4 will be released on Thursday."
  - title: Recipe
    fields: {dish: string, ingredients: array, minutes: integer}
    present:
      - "Pancakes: whisk 2 eggs, 200 g flour and 300 ml milk, then fry for 2 minutes a side."
      - "For a quick salsa, chop three tomatoes and an onion, and stir in lime juice and salt."
      - "Roast the chicken with garlic and thyme at 200C for 70 minutes."
      - "番茄炒蛋：鸡蛋三个打散炒熟，加入两个番茄和少许盐，翻炒三分钟。"
      - "Overnight oats. Mix oats, yoghurt and honey. Chill for eight hours."
    absent:
      - "The pancakes at Joe's were cold and we waited 40 minutes for them."
      - "Cutting the budget while hiring is a recipe for disaster."
      - "The price of eggs rose by a fifth last year."
      - "今天中午你想吃什么？我请客。"
      - "To reset the router, hold the button for ten seconds and wait."
  - title: HotelBooking
    description: A confirmed or requested stay at a hotel
    fields: {hotel: string, guest: string, check_in: string, nights: integer}
    present:
      - "Dear Ms Okafor, your double room at the Harbour Inn is confirmed for 3 nights from 14 May."
      - "I'd like a twin room for two nights from Friday, under the name Lindqvist."
      - "王先生，您已成功预订杭州湖滨酒店大床房，8月2日入住，共两晚。"
      - "Grand Astoria / ref 88213 / arr 02-11 dep 05-11 / J. Weiss / breakfast incl."
    absent:
      - "The Harbour Inn was built in 1890 and survived two fires."
      - "Hotel prices in the capital have doubled since the spring."
      - "杭州的秋天真美，湖边全是桂花香。"
      - "Your table for four at Chez Marie is booked for 8 pm tonight."
  - title: Prescription
    fields: {drug: string, dose: string, frequency: string}
    present:
      - "Amoxicillin 500 mg, one capsule three times a day for seven days."
      - "Dr Rao has put you on 20 mg of atorvastatin, to be taken each evening."
      - "布洛芬缓释胶囊，每次一粒，每日两次，饭后服用。"
      - "Rx: metformin 850mg PO BID #60, 2 refills"
    absent:
      - "The pharmacy on King Street now closes at six."
      - "Drug companies spent more on advertising than ever last year."
      - "我昨天头疼得厉害，睡了一觉就好了。"
      - "Water the orchid twice a week, about 100 ml each time."
  - title: Shipment
    description: A notice that a parcel is on its way
    fields: {carrier: string, tracking_number: string, expected: string}
    present:
      - "Good news! Your order left our warehouse with DHL, tracking JD0144, and should arrive on Monday."
      - "UPS 1Z999AA1: out for delivery today between 2 and 4."
      - "您的包裹已由顺丰发出，单号SF1234567，预计明天送达。"
      - "I posted the books this morning by Royal Mail, ref RM77, so you should have them by Thursday."
    absent:
      - "We are sorry, the item is out of stock and your order has been cancelled."
      - "DHL is opening a new sorting centre near Leipzig."
      - "请问满多少元可以包邮？"
      - "Your password was changed on Monday. If this was not you, call us."
  - title: Person
    fields: {name: string, age: integer, occupation: string}
    present:
      - "Ingrid Sol, 52, is a vet in Tromsø."
      - "Hi, I'm Dev. I turned thirty last week and I drive a bus."
      - "李梅今年二十八岁，是一名小学老师。"
      - "The prize went to the architect Paulo Reis, who is 67."
    absent:
      - "The bridge is 52 years old and needs a new deck."
      - "Nurses and teachers are in short supply everywhere."
      - "明天有大雨，出门记得带伞。"
      - "Please enter your name and age in the form below."
  - description: A review of a film, with the reviewer's verdict
    fields: {film: string, stars: integer, verdict: string}
    present:
      - "Night Harvest is slow, gorgeous and far too long. Three stars."
      - "Walked out of Turbo Dogs 2 after an hour. Awful jokes, worse acting."
      - "《远山》拍得很感人，演员演技在线，强烈推荐。"
      - "I did not expect to cry at a cartoon, but Paper Moon Boy is a small masterpiece."
    absent:
      - "Night Harvest is showing at 18:30 and 21:00 on screen two."
      - "Shall we go to the cinema on Saturday, or stay in?"
      - "这家火锅店味道一般，服务也慢，两星。"
      - "Shooting for the sequel begins in Prague next autumn."
  - title: BankTransfer
    fields: {sender: string, recipient: string, amount: number, currency: string}
    present:
      - "You sent £45.00 to Hannah Moss on 3 March. Reference: dinner."
      - "Wire of USD 12,000 from Alder Corp to Birch LLC has been completed."
      - "您尾号3321的账户向张伟转账500元，已到账。"
      - "Please move 300 euros from my savings to Marco's account today."
    absent:
      - "Our branches will be closed on the bank holiday."
      - "The euro rose by half a cent against the dollar."
      - "银行的新应用比以前好用多了。"
      - "United have completed the transfer of their new goalkeeper."
  - title: PropertyListing
    description: A home that is offered for sale or to let
    fields: {kind: string, bedrooms: integer, price: number, area: string}
    present:
      - "Bright two-bed flat in Leith, third floor, £950 a month, available now."
      - "Just listed: 4BR colonial on half an acre in Maplewood. $615,000."
      - "朝阳区两室一厅出租，精装修，月租六千。"
      - "Room going in our shared house from June, 400 including bills. Message me."
    absent:
      - "We finally painted the spare bedroom yellow."
      - "House prices fell for the third month in a row."
      - "楼上的邻居每天半夜都很吵。"
      - "Mountain bike, two years old, new tyres, £300 or near offer."
  - fields: {home_team: string, away_team: string, home_goals: integer, away_goals: integer}
    present:
      - "Porto beat Braga 3-1 at home last night."
      - "FT: Leeds 0, Hull 0."
      - "昨晚上海海港主场二比一战胜山东泰山。"
      - "A late header gave visitors Lyon a 2-1 win in Nantes."
    absent:
      - "Porto's stadium is getting a new roof."
      - "My son has football practice on Wednesdays."
      - "球票太贵了，我还是在家看吧。"
      - "The council voted 7-2 to close the library."
  - title: LeaveRequest
    description: An employee asks for time off
    fields: {employee: string, first_day: string, last_day: string, reason: string}
    present:
      - "Hi Sam, could I take 12 to 16 August off for my sister's wedding? Thanks, Noor"
      - "I've come down with flu and need to stay home today and tomorrow. - Ben"
      - "经理您好，我因家中有事，申请下周一至周三请假三天。刘洋"
      - "Annual leave: K. Duarte, 2 Jan - 9 Jan, awaiting approval."
    absent:
      - "Staff now get 27 days of annual leave, up from 25."
      - "Back from Crete, it was wonderful. Photos to follow!"
      - "经理您好，上个月的销售报表已经发到您的邮箱。"
      - "Hi Sam, could I have a second monitor? Thanks, Noor"
  - title: Citation
    description: A reference to a published paper or book
    fields: {authors: array, title: string, year: integer}
    present:
      - "Marsh, T. and Oyelaran, F. (2011). Tidal memory in limpets. J. Shore Biol. 14, 33-41."
      - "See Helen Voss's The Quiet Ledger, published in 1998, for the full story."
      - "陈立：《城市交通规划导论》，北京：建工出版社，2015年。"
      - "[7] R. Imai et al., Sparse routing at scale, Proc. NetSys, 2020."
    absent:
      - "Remember to cite your sources, or you will lose marks."
      - "The driver received a citation for speeding in 2019."
      - "图书馆周日不开门。"
      - "I have been meaning to read more this year."
held-out:
  - title: FlightBooking
    description: A confirmed booking of a flight
    fields: {passenger: string, flight_number: string, origin: string, destination: string}
    present:
      - "Confirmed: Ana Ruiz, IB3166, Madrid to London, 4 May, seat 12C."
      - "Mr Okoye, your trip is booked. You leave Lagos for Paris on AF149 at 23:10."
      - "E-ticket for LEE/MIN. KE081 ICN-JFK. Reference X7Q2PL."
      - "王芳女士，您已成功预订CA1501航班，北京飞往上海。"
      - "Hi Dad, I got my ticket! I'm on QF9 from Perth to Heathrow on Sunday. Love, Josie"
    absent:
      - "Fly to Rome from only £29 this autumn. Book now!"
      - "Your room at the Grand Hotel is confirmed for two nights from 4 May."
      - "I'm terrified of flying, so we usually take the train."
      - "机场附近新开了一家咖啡店，环境不错。"
      - "The quarterly figures are attached. Shout if anything looks odd."
  - title: ProductReview
    fields: {product: string, rating: integer, opinion: string}
    present:
      - "This kettle boils fast but the lid feels flimsy. Three stars."
      - "Best running shoes I have owned. 500 km and still comfortable."
      - "The X200 headphones died after a week. Avoid."
      - "这款电饭煲煮饭很香，清洗也方便，五星好评。"
      - "Decent tent for the money, although it leaks a little at the seams. 4/5"
    absent:
      - "Your kettle has been dispatched and should arrive on Thursday."
      - "Does this tent come in green?"
      - "Your annual performance review is on Monday at ten."
      - "本店春节期间暂停发货，初八恢复。"
      - "The train to Bristol is delayed by twenty minutes."
  - description: A doctor's prescription of a medicine
    fields: {drug: string, dose: string, frequency: string}
    present:
      - "Amoxicillin 500 mg, three times a day for seven days."
      - "Dr Shah has started you on metformin, 850 mg with breakfast and dinner."
      - "Rx: salbutamol inhaler, 2 puffs every 4 hours as needed."
      - "处方：布洛芬缓释胶囊，每次0.3克，每日两次。"
      - "Take one 20 mg tablet of atorvastatin each night."
    absent:
      - "The pharmacy closes at six on Saturdays."
      - "I've had a headache since Tuesday and I can't sleep."
      - "Your blood test came back normal, so no treatment is needed."
      - "医院停车场正在维修，请从东门进入。"
      - "Water the fern twice a week and keep it out of the sun."
  - fields: {name: string, email: string, phone: string}
    present:
      - "Reach me at lena.berg@example.org or on 555-0142. Lena Berg"
      - "Best regards, Omar Aziz | Sales | +44 20 7946 0011 | omar@example.com"
      - "The plumber is Pete Doyle, his mobile is 07700 900123."
      - "联系人：李明，电话 138-0000-1234，邮箱 liming@example.cn"
      - "For tickets, write to Sue Park at tickets@example.net."
    absent:
      - "My phone fell in the sink and now it won't charge."
      - "Too many e-mails today. I will answer the rest tomorrow."
      - "The parcel weighs 4.2 kg and measures 30 by 40 cm."
      - "明天有大雨，出门记得带伞。"
      - "Someone rang while you were out, but they did not say who they were."
  - title: RentalListing
    description: A home that is offered for rent
    fields: {location: string, bedrooms: integer, monthly_rent: number}
    present:
      - "To let: bright two-bed flat in Camden, £1,900 pcm, available now."
      - "Studio near the university, $850 a month with utilities. No pets."
      - "Our three-bedroom house in Ghent is free from July for €1,400 monthly. Message me to view."
      - "朝阳区两室一厅出租，精装修，月租6500元。"
      - "1BR/1BA, Capitol Hill, parking included, 1650/mo, 12-month lease."
    absent:
      - "Rents in London rose by 9% last year, a survey has found."
      - "We finally painted the bedroom. It took the whole weekend."
      - "Hire a van from £35 a day, with unlimited mileage."
      - "楼上邻居每天晚上都很吵，我睡不好。"
      - "The library will stay open late during the exams."
  - title: MatchResult
    fields: {home_team: string, away_team: string, score: string}
    present:
      - "Leeds 2, Everton 1. A late header settled it."
      - "The Bulls beat the Knicks 104-99 in Chicago last night."
      - "Full time at Eden Park: New Zealand 31 Australia 17."
      - "昨晚上海海港主场3比0战胜山东泰山。"
      - "Ajax and PSV shared the points in a goalless draw."
    absent:
      - "Tickets for next season go on sale on Monday."
      - "Everton have signed a new goalkeeper for £8m."
      - "Your search did not match any results."
      - "我每周六早上都去公园跑步。"
      - "Her credit score went up after she paid off the loan."
# Every field but the first may be null. Each text is followed by those that it states.
fields:
  - fields: {vendor: string, invoice_date: date, due_date: date, po_number: string, tax: number}
    texts:
      "Invoice from Pixel & Pine Studio, 14 January 2026. Total £910.": [invoice_date]
      "Brightwater Plumbing, against your order PO-551: $240 plus $19.20 tax, due 2026-03-01.": [due_date, po_number, tax]
      "Please pay EUR 1,200 for hosting. Regards, Nordnet AB": []
      "Citywide Couriers. Issued 2 May 2026, payable by 30 May 2026. $86.40.": [invoice_date, due_date]
  - fields: {name: string, age: integer, email: string, city: string, employer: string}
    texts:
      "Lena Berg, 34, lives in Oslo.": [age, city]
      "Write to Omar Aziz at omar@example.com.": [email]
      "Pete Doyle fixed our boiler.": []
      "李明今年28岁，在星海科技工作。": [age, employer]
  - fields: {item: string, size: [S, M, L], colour: string, quantity: integer, gift_wrap: boolean}
    texts:
      "Two blue T-shirts, please.": [colour, quantity]
      "I'd like the wool jumper in size L, gift-wrapped.": [size, gift_wrap]
      "Do send me some socks.": []
      "Three red caps, size S, no gift wrap.": [size, colour, quantity, gift_wrap]
  - fields: {title: string, date: date, room: string, organiser: string, minutes: integer}
    texts:
      "Design review in room 4B.": [room]
      "Priya has called a budget meeting for 3 March 2026.": [date, organiser]
      "The stand-up takes 15 minutes.": [minutes]
      "Safety training, 9 June 2026, Hall C, 90 minutes, run by Tom Reyes.": [date, room, organiser, minutes]
